"""Sliding a window over any number of tokens so that each is scored exactly once."""

from collections.abc import Iterable, Iterator

import numpy as np

from gptcli.data.tokens import Marked


def sliding_windows(parts: Iterable[Marked], context: int, stride: int) -> Iterator[Marked]:
    """Windows of up to `context + 1` tokens over one sequence that arrives in parts.

    The first window scores all that it can. Each later one starts `stride` tokens on, and scores
    only the tokens that no earlier one reached.
    """
    tokens, scored = np.empty(0, np.int64), np.empty(0, np.bool_)
    for part in parts:
        tokens, scored = np.concatenate([tokens, part.tokens]), np.concatenate([scored, part.scored])
        scored[:1] = False  # nothing comes before it
        while len(tokens) > context:
            if scored[: context + 1].any():
                yield Marked(tokens[: context + 1], scored[: context + 1].copy())
            scored[: context + 1] = False
            tokens, scored = tokens[stride:], scored[stride:]
    if scored.any():
        yield Marked(tokens, scored)
