"""`--task preference`: how often the model finds the chosen answer likelier than the rejected one."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np

from gptcli.checkpoint.contents import Checkpoint
from gptcli.config.schema import ScoringConfig
from gptcli.data.example_tokens import ExampleEncoder
from gptcli.data.examples import Example
from gptcli.data.fitting import fit
from gptcli.data.tokens import Marked
from gptcli.engines.base import Engine
from gptcli.errors import InputError
from gptcli.evaluation.reading import BatchReader
from gptcli.evaluation.scoring import (
    encoder_of,
    example_windows,
    longest_window,
    score_windows,
    windows_at_once,
)
from gptcli.evaluation.tasks import Graded, graded_choices

_PAIRS_AT_ONCE = 64  # enough to batch windows of like length, and few enough to show progress


def score_preferences(
    engine: Engine,
    checkpoint: Checkpoint,
    pairs: Mapping[int, Example],
    options: ScoringConfig,
    *,
    encoder: ExampleEncoder | None = None,
    on_progress: Callable[[int], object] = lambda count: None,
) -> Graded:
    """Grade preference pairs, which are keyed by their place in the data. A tie counts as wrong."""
    encoder = encoder or encoder_of(checkpoint)
    right, right_per_character, records = [], [], []
    waiting, reader = iter(pairs.items()), BatchReader(engine)
    while batch := list(itertools.islice(waiting, max(_PAIRS_AT_ONCE, options.batch_size or 0))):
        sides: list[Marked] = []
        for index, pair in batch:
            try:
                fitting = fit(pair, encoder, longest_window(engine, options)).sequences
                chosen, rejected = fitting or map(encoder.single, (pair, pair.rejected_side))
            except InputError as error:
                raise InputError(f"Example {index + 1:,}, for {checkpoint.source}: {error}") from error
            sides += [chosen.marked, rejected.marked]
        totals = _logprobs(reader, sides, encoder, options).reshape(-1, 2).tolist()
        for number, ((index, pair), (good, bad)) in enumerate(zip(batch, totals, strict=True)):
            first, second = sides[2 * number : 2 * number + 2]
            # The template may drop all that differs, or a whole answer. Then there is nothing to prefer.
            differ = first.scored.any() and not np.array_equal(first.tokens, second.tokens)
            texts = [Example(turns).text for turns in (pair.messages[len(pair.prompt) :], pair.rejected)]
            right.append(bool(differ and good > bad))
            right_per_character.append(bool(differ and good * len(texts[1]) > bad * len(texts[0])))
            records.append(
                {
                    "index": index,
                    "prompt": pair.prompt[-1]["content"] if pair.prompt else "",
                    "chosen": texts[0],
                    "rejected": texts[1],
                    "chosen_logprob": good,
                    "rejected_logprob": bad,
                }
            )
        on_progress(len(batch))
    return graded_choices(checkpoint, right, right_per_character, records)


def _logprobs(
    reader: BatchReader, sequences: list[Marked], encoder: ExampleEncoder, options: ScoringConfig
) -> np.ndarray:
    """The log-probability of each sequence's scored tokens. One beyond the context is read in windows."""
    engine, bos = reader.engine, encoder.text.bos
    windows = [
        (n, w) for n, each in enumerate(sequences) for w in example_windows(each, engine, options, bos)
    ]
    lengths = Counter[int]()  # of each pair's longest window, so that its sides stay neighbours
    for n, window in windows:
        lengths[n // 2] = max(lengths[n // 2], len(window.tokens) - 1)
    windows.sort(key=lambda item: lengths[item[0] // 2])
    totals = np.zeros(len(sequences))
    while windows:  # the longest first
        length = lengths[windows[-1][0] // 2]
        batch = [windows.pop() for _ in range(min(windows_at_once(engine, options, length), len(windows)))]
        owners, marked = zip(*batch, strict=True)
        _, logprobs, _ = score_windows(reader, length, marked, encoder)
        np.add.at(totals, np.repeat(owners, [window.scored.sum() for window in marked]), logprobs)
    return totals
