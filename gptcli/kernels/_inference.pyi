from collections.abc import Mapping, Sequence

import numpy as np

def usable_kernels() -> list[str]: ...
def softmax_quantile(logits: np.ndarray, low: float, high: float, /) -> tuple[int, float] | None: ...

class Cache:
    slots: int
    capacity: int
    pages_in_use: int
    def copy(self, source: int, target: int, length: int, start: int = 0) -> None: ...

class Future:
    def __init__(self, width: int, count: int, weights: Mapping[str, np.ndarray], /) -> None: ...

_Feeds = Sequence[tuple[int, int, Sequence[int], int]]
_States = Sequence[tuple[int, int]]

class Model:
    def __init__(
        self,
        arch: object,
        rope_amplitude: float,
        weights: Mapping[str, np.ndarray],
        kernels: str,
        threads: int,
        beside: Model | None = None,
    ) -> None: ...
    def new_cache(self, slots: int, capacity: int, states: int, /) -> Cache: ...
    def forward(self, cache: Cache, feeds: _Feeds, states: _States, out: np.ndarray) -> None: ...
    def hidden(self, cache: Cache, feeds: _Feeds, states: _States, out: np.ndarray) -> None: ...
    def logits(self, hidden: np.ndarray, out: np.ndarray, tiles: Sequence[int] = ()) -> None: ...
    def future(
        self, heads: Future, head: int, states: np.ndarray, tokens: Sequence[int], out: np.ndarray
    ) -> None: ...
