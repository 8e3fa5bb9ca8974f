from collections.abc import Mapping, Sequence

import numpy as np

def usable_kernels() -> list[str]: ...

class Cache:
    slots: int
    capacity: int
    def copy(self, source: int, target: int, length: int) -> None: ...

_Feeds = Sequence[tuple[int, int, Sequence[int], int]]

class Model:
    def __init__(
        self,
        arch: object,
        rope_amplitude: float,
        weights: Mapping[str, np.ndarray],
        kernels: str,
        threads: int,
        /,
    ) -> None: ...
    def new_cache(self, slots: int, capacity: int, /) -> Cache: ...
    def forward(self, cache: Cache, feeds: _Feeds, out: np.ndarray) -> None: ...
    def hidden(self, cache: Cache, feeds: _Feeds, out: np.ndarray) -> None: ...
    def logits(self, hidden: np.ndarray, out: np.ndarray) -> None: ...
