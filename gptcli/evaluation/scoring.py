"""Log-probabilities of known tokens, and the windows in which a long text is scored."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from gptcli.checkpoint.contents import Checkpoint
from gptcli.config.schema import ControlTokens, ScoringConfig
from gptcli.data.example_tokens import ExampleEncoder
from gptcli.data.tokens import Marked
from gptcli.engines.base import Engine, Scores
from gptcli.engines.slots import SlotInput
from gptcli.errors import InputError, RunError
from gptcli.evaluation.reading import BatchReader

_LONGEST_DEFAULT_CONTEXT = 2048
_LOGITS_AT_ONCE = 1 << 24
_CACHE_NUMBERS_AT_ONCE = 1 << 24


def encoder_of(checkpoint: Checkpoint, control_tokens: ControlTokens = False) -> ExampleEncoder:
    """The encoder that gives data the tokens that it would have in training this model."""
    return ExampleEncoder(
        checkpoint.tokenizer, checkpoint.chat_template, control_tokens, checkpoint.answer_end
    )


def score_targets(
    engine: Engine, hidden: np.ndarray, targets: Sequence[int] | np.ndarray, *, greedy: bool = False
) -> Scores:
    """Score `targets[i]` from `hidden[i]`. The logits are made a few rows at a time, as they are huge."""
    ids = np.asarray(targets, np.int64)
    rows = min(max(_LOGITS_AT_ONCE // engine.arch.vocab_size, 1), 1024)
    if engine.name == "native":  # it is as fast on fewer, and they add to the peak of a LoRA run's memory
        rows = min(rows, max(_LOGITS_AT_ONCE // 4 // engine.arch.vocab_size, 64))
    starts = range(0, max(len(ids), 1), rows)
    parts = [engine.score(hidden[at : at + rows], ids[at : at + rows], greedy=greedy) for at in starts]
    logprobs, is_likeliest = map(np.concatenate, zip(*parts, strict=True))
    scores = Scores(logprobs.astype(np.float64), is_likeliest)
    if not np.isfinite(scores.logprobs).all():
        raise RunError("The logits hold NaN or infinity, so there is no score. The weights are broken.")
    return scores


def score_windows(
    reader: BatchReader, capacity: int, windows: Sequence[Marked], encoder: ExampleEncoder, lead: int = 0
) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """The windows' scored tokens in a row, their log-probabilities, and each window's hidden states.

    The states begin `lead` places before the one that predicts the window's first scored token.
    """
    tails = [window.scored[max(int(window.scored.argmax()) - lead, 1) :] for window in windows]
    rows = [
        [encoder.tokenizer.as_first(int(each.tokens[0])), *each.tokens[1:-1].tolist()] for each in windows
    ]
    batch = [SlotInput(row, len(tail)) for row, tail in zip(rows, tails, strict=True)]
    targets = encoder.targets(np.concatenate([window.tokens[window.scored] for window in windows]))
    hidden, wanted = reader.hidden(batch, capacity), np.concatenate(tails)
    scores = score_targets(reader.engine, hidden if wanted.all() else hidden[np.flatnonzero(wanted)], targets)
    return targets, scores.logprobs, np.split(hidden, np.cumsum([len(tail) for tail in tails])[:-1])


def longest_window(engine: Engine, options: ScoringConfig) -> int:
    """The window for an example or a question, which must not lose its beginning."""
    longest = engine.arch.context
    if options.context is not None and options.context > longest:
        raise InputError(f"--context {options.context} is more than this model's context of {longest}.")
    return options.context or longest


def window_and_stride(engine: Engine, options: ScoringConfig) -> tuple[int, int]:
    """The sliding window and stride for a text. The default is capped, as distant context adds little."""
    context = min(longest_window(engine, options), options.context or _LONGEST_DEFAULT_CONTEXT)
    stride = options.stride or max(context // 2, 1)
    if stride > context:
        raise InputError(f"--stride {stride} is more than the context of {context}, so it would skip tokens.")
    return context, stride


def windows_at_once(engine: Engine, options: ScoringConfig, length: int) -> int:
    """The batch size: enough tokens to keep the matrix products efficient, within a modest cache."""
    fitting = _CACHE_NUMBERS_AT_ONCE // engine.arch.cached_per_slot(length)
    return options.batch_size or max(min(4096 // length, fitting), 1)


def sliding_windows(
    parts: Iterable[Marked], context: int, stride: int, bos: Sequence[int] = ()
) -> Iterator[Marked]:
    """Windows of up to `context + 1` tokens over one sequence that arrives in parts.

    The first window scores all that it can. Each later one starts `stride` tokens on, has any `bos` in the
    place of its first token, and scores only the tokens that no earlier one reached.
    """
    tokens, scored = np.empty(0, np.int64), np.empty(0, np.bool_)
    opening: Sequence[int] = ()
    for part in parts:
        tokens, scored = np.concatenate([tokens, part.tokens]), np.concatenate([scored, part.scored])
        scored[:1] = False  # nothing comes before it
        while len(tokens) > context:
            if scored[: context + 1].any():
                yield _with_opening(tokens[: context + 1], scored[: context + 1].copy(), opening)
            scored[: context + 1] = False
            tokens, scored, opening = tokens[stride:], scored[stride:], bos[-1:]
    if scored.any():
        yield _with_opening(tokens, scored, opening)


def example_windows(
    sequence: Marked, engine: Engine, options: ScoringConfig, bos: Sequence[int]
) -> Iterator[Marked]:
    """One window, unless the sequence is longer than the model's context."""
    context = longest_window(engine, options)
    return sliding_windows([sequence], context, options.stride or max(context // 2, 1), bos)


def _with_opening(tokens: np.ndarray, scored: np.ndarray, opening: Sequence[int]) -> Marked:
    if not opening:
        return Marked(tokens, scored)
    if tokens[1] == opening[0] and not scored[1]:  # a document begins there
        return Marked(tokens[1:], scored[1:])
    return Marked(np.concatenate([opening, tokens[1:]]), scored)
