"""Loss, perplexity and bits per byte of a text of any length.

Bits per byte does not depend on the tokenizer, so it compares any two models, and compressors too.
"""

import bz2
import itertools
import lzma
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gptcli.checkpoint.contents import Checkpoint
from gptcli.config.schema import ScoringConfig
from gptcli.data.example_tokens import ExampleEncoder
from gptcli.data.examples import Example
from gptcli.data.files import StreamedDocument
from gptcli.data.fitting import TOO_LONG, fit
from gptcli.data.tokens import Marked, TextEncoder
from gptcli.engines.base import Engine
from gptcli.errors import InputError, notes
from gptcli.evaluation.future import FutureTally
from gptcli.evaluation.reading import BatchReader
from gptcli.evaluation.scoring import (
    encoder_of,
    example_windows,
    longest_window,
    score_windows,
    sliding_windows,
    window_and_stride,
    windows_at_once,
)
from gptcli.evaluation.statistics import LossCells, LossTally, perplexity


@dataclass(frozen=True)
class TextScore:
    model: str
    loss: float  # nats a token
    perplexity: float
    bits_per_byte: float
    bits_per_byte_ci95: tuple[float, float] | None
    compressor: str
    compressor_bits_per_byte: float
    tokens: int
    bytes: int
    context: int
    stride: int
    future_losses: list[float | None]  # nats a token of each future-token head, if the model has any


def score_text(
    engine: Engine,
    checkpoint: Checkpoint,
    documents: Iterable[StreamedDocument],
    options: ScoringConfig,
    on_progress: Callable[[int], object] = lambda size: None,
    *,
    encoder: ExampleEncoder | None = None,
    cells: LossCells | None = None,
    compress: bool = True,
) -> TextScore:
    """Score documents in sliding windows.

    `on_progress` is called with the bytes of each batch. `cells` gets the losses, to compare two models.
    A caller that ignores the compressor's figures saves their time with `compress=False`.
    """
    context, stride = window_and_stride(engine, options)
    encoder = encoder or encoder_of(checkpoint)
    windows = _windows(itertools.islice(documents, options.limit), encoder, engine, options)

    sizes = np.array(checkpoint.tokenizer.byte_counts)
    # A compressor has to pay for the breaks between documents too.
    pieces = [piece or b"\n" for piece in checkpoint.tokenizer.pieces]
    compressors: dict[str, Any] = {"bzip2": bz2.BZ2Compressor(), "xz": lzma.LZMACompressor()}  # the baseline
    compressed = dict.fromkeys(compressors, 0)  # bytes
    tally, future = LossTally(), FutureTally(engine, checkpoint)
    reader, longest = BatchReader(engine), context
    for numbered, capacity in _batches(windows, engine, options, context):
        batch = [window for _, window in numbered]
        targets, logprobs, hidden = score_windows(reader, capacity, batch, encoder, lead=future.heads)
        longest = max(longest, *(len(window.tokens) - 1 for window in batch))
        tally.add(-logprobs, sizes[targets])
        if cells is not None:
            nats = np.split(-logprobs, np.cumsum([window.scored.sum() for window in batch])[:-1])
            for (number, window), own in zip(numbered, nats, strict=True):
                cells.add(number, own, sizes[window.tokens[window.scored]])
        for window, states in zip(batch, hidden, strict=True):
            future.add(window, states)
        text = b"".join(map(pieces.__getitem__, targets.tolist())) if compress else b""
        for name, stream in compressors.items():
            compressed[name] += len(stream.compress(text))
        on_progress(int(sizes[targets].sum()))

    if not tally.bytes:
        raise InputError("There is nothing to score: the text is too short, or its examples have no answers.")
    size, compressor = min((compressed[name] + len(each.flush()), name) for name, each in compressors.items())
    loss = tally.nats / tally.tokens
    return TextScore(
        model=checkpoint.source,
        loss=loss,
        perplexity=perplexity(loss),
        bits_per_byte=tally.bits_per_byte(),
        bits_per_byte_ci95=tally.interval(),
        compressor=compressor,
        compressor_bits_per_byte=8 * size / tally.bytes,
        tokens=tally.tokens,
        bytes=tally.bytes,
        context=longest,
        stride=stride,
        future_losses=future.losses(),
    )


def _batches(
    windows: Iterable[tuple[int, Marked]], engine: Engine, options: ScoringConfig, context: int
) -> Iterator[tuple[list[tuple[int, Marked]], int]]:
    """Batches of numbered windows in order, each with the cache capacity that its longest needs."""
    batch: list[tuple[int, Marked]] = []
    capacity = 0
    for number, window in windows:
        most = context if len(window.tokens) <= context + 1 else engine.arch.context
        needed = min(1 << len(window.tokens).bit_length(), most)  # few sizes, so that a cache is reused
        if len(batch) >= windows_at_once(engine, options, max(capacity, needed)):
            yield batch, capacity
            batch, capacity = [], 0
        batch.append((number, window))
        capacity = max(capacity, needed)
    if batch:
        yield batch, capacity


def bytes_to_score(documents: Iterable[StreamedDocument], options: ScoringConfig) -> int:
    """An estimate of the bytes that `score_text` will report, which a compressed file's size is not."""
    total = 0
    for document in itertools.islice(documents, options.limit):
        if isinstance(document, Example):
            document = [turn["content"] for turn in document.messages if turn["role"] == "assistant"]
        total += sum(len(text.encode(errors="replace")) for text in document)
    return total


def _windows(
    documents: Iterable[StreamedDocument], encoder: ExampleEncoder, engine: Engine, options: ScoringConfig
) -> Iterator[tuple[int, Marked]]:
    """Windows, each with the number of its example or its run of texts. Texts run on as in training."""
    numbers, bos, too_long = itertools.count(), encoder.text.bos, 0
    limit = longest_window(engine, options)

    for are_examples, group in itertools.groupby(documents, lambda document: isinstance(document, Example)):
        if not are_examples:
            texts = run_of_texts((text for text in group if not isinstance(text, Example)), encoder.text)
            number, windows = next(numbers), sliding_windows(texts, *window_and_stride(engine, options), bos)
            yield from ((number, window) for window in windows)
            continue
        for example in (replace(each, rejected=()) for each in group if isinstance(each, Example)):
            number, fitted = next(numbers), fit(example, encoder, limit)
            # Every answer is scored, so that any two models are compared on the same ones.
            loses_some = fitted.left_out == TOO_LONG or fitted.lost_answers > 0
            too_long += loses_some
            for sequence in encoder.sequences(example) if loses_some else fitted.sequences:
                yield from ((number, each) for each in example_windows(sequence.marked, engine, options, bos))
    if too_long:
        notes.warning(
            f"{too_long:,} of the examples are longer than the context of {limit:,}, so they are scored in "
            "windows, of which the later ones lack the beginning."
        )


def run_of_texts(texts: Iterable[Iterable[str]], encoder: TextEncoder) -> Iterator[Marked]:
    """The tokens of documents in a row, each after its opening."""
    for number, chunks in enumerate(texts):
        # Where the start token cannot come first, the text's own first token does.
        opening = encoder.opening(first=number == 0) if number or not encoder.tokenizer.lead_in else []
        # BOS always follows the end of a document, so there is nothing to predict.
        yield Marked(np.array(opening, np.int64), np.arange(len(opening)) < len(opening) - len(encoder.bos))
        for ids in encoder.encode_document(chunks, opening):
            yield Marked(ids.astype(np.int64), np.ones(len(ids), dtype=np.bool_))
