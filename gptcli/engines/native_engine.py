"""The CPU engine: the whole forward pass in one call to the C++ in kernels/inference."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from gptcli.checkpoint.adapters import Adapters
from gptcli.checkpoint.contents import Checkpoint
from gptcli.checkpoint.weights import Deferred, as_array, as_float32, as_parts, entries, type_name
from gptcli.engines.base import Feed, Scores
from gptcli.kernels import _inference
from gptcli.model.architecture import Architecture
from gptcli.model.frequencies import SINUSOID_THETA, inverse_frequencies, rope_amplitude, rope_frequencies
from gptcli.model.saved_states import SavedStates, state_rows
from gptcli.model.shapes import GROUP, TILE, model_tensors

# A vocabulary learns its common tokens first, so the lowest ids make up most of any text.
_COMMON_SHARE = 1 / 8
_FEWEST_COMMON = 4096
_LOGITS_IN_CPU_CACHE = 1 << 16  # the softmax goes over them three times
_FEWEST_IN_PLACE = 1 << 23  # weights; fewer fit the CPU's cache as float32 tiles, which take less work
_LARGEST_ADAPTER = 1 / 4  # of its matrix's size; a larger one is faster merged
_NARROWEST_IN_SHORTS = 256  # a narrower classifier spends most of its time outside the products
_LENGTH_IN_SHORTS = 32760  # as `round_to_shorts` gives the inputs, so that no sum of products leaves 32 bits


class NativeCache:
    """The C++ cache, and which texts its recurrent states stand for, if the model has any."""

    def __init__(self, model: _inference.Model, slots: int, capacity: int, is_recurrent: bool) -> None:
        self.slots, self.capacity = slots, capacity
        self.memory = model.new_cache(slots, capacity, state_rows(slots) * is_recurrent)
        self.saved = SavedStates(slots) if is_recurrent else None

    def copy(self, source: int, target: int, length: int, start: int = 0) -> None:
        self.memory.copy(source, target, length, start)
        if self.saved:
            self.saved.copy(source, target, length)


class NativeEngine:
    """The C++ engine. A token's logits have the same bits in any batch and at any number of threads."""

    name = "native"
    softmax_quantile = staticmethod(_inference.softmax_quantile)

    def __init__(
        self,
        checkpoint: Checkpoint,
        threads: int,
        kernels: str | None = None,
        beside: "NativeEngine | None" = None,
        adapters: Adapters | None = None,
    ) -> None:
        """`beside` is an engine that takes turns with this one, and shares its threads.

        `adapters` are computed beside the checkpoint's matrices, so that `update_adapters` is cheap.
        """
        checkpoint.check()
        self.arch = checkpoint.arch
        self.kernels = kernels or _inference.usable_kernels()[0]
        partner = [beside._model] if beside else []
        # A classifier reads whole texts, so arithmetic bounds it, and x86 multiplies shorts twice as fast.
        in_shorts = checkpoint.classes is not None and self.arch.width >= _NARROWEST_IN_SHORTS
        in_shorts &= self.kernels.startswith("avx")
        arrays = native_arrays(checkpoint, threads, in_shorts=in_shorts, merged=adapters is not None)
        self._adapters = _adapter_arrays(adapters, self.arch) if adapters else {}
        arrays |= self._adapters
        self._model: _inference.Model = _inference.Model(
            self.arch, rope_amplitude(self.arch), arrays, self.kernels, threads, *partner
        )
        common = min(max(self.arch.vocab_size * _COMMON_SHARE, _FEWEST_COMMON), self.arch.vocab_size)
        self._common_tiles = list(range(math.ceil(common / TILE)))

    @staticmethod
    def supports(arch: Architecture) -> bool:
        return not arch.features_other_than(
            "short_conv", "delta_net", "multipliers", "attention_gate", "partial_rope"
        )

    def update_adapters(self, adapters: Adapters) -> None:
        """Take new values for the adapters that the engine was made with. Earlier caches are then stale."""
        for name, array in _adapter_arrays(adapters, self.arch).items():
            self._adapters[name][...] = array

    def new_cache(self, slots: int, capacity: int) -> NativeCache:
        return NativeCache(
            self._model, slots, capacity, self.arch.layers_with("attention") < self.arch.layers
        )

    def forward(self, cache: NativeCache, feeds: Sequence[Feed]) -> np.ndarray:
        return self._feed(self._model.forward, cache, feeds, self.arch.vocab_size)

    def hidden(self, cache: NativeCache, feeds: Sequence[Feed]) -> np.ndarray:
        return self._feed(self._model.hidden, cache, feeds, self.arch.width)

    def logits(self, hidden: np.ndarray) -> np.ndarray:
        logits = np.empty((len(hidden), self.arch.vocab_size), np.float32)
        self._model.logits(np.ascontiguousarray(hidden), logits)
        return logits

    def rough_logits(self, hidden: np.ndarray, context: list[int]) -> np.ndarray:
        first_rare = len(self._common_tiles) * TILE
        rare_tiles = sorted({token // TILE for token in context if token >= first_rare})
        logits = np.full((len(hidden), self.arch.vocab_size), -np.inf, np.float32)
        self._model.logits(np.ascontiguousarray(hidden), logits, self._common_tiles + rare_tiles)
        return logits

    @np.errstate(all="ignore")  # the caller reports logits that are not finite
    def score(self, hidden: np.ndarray, targets: np.ndarray, *, greedy: bool) -> Scores:
        logits = self.logits(hidden)
        likeliest = logits.argmax(1)
        places, count = np.arange(len(logits)), max(_LOGITS_IN_CPU_CACHE // logits.shape[1], 1)
        peaks = logits[places, likeliest]
        logprobs = logits[places, targets] - peaks
        for start in range(0, len(logits), count):
            rows = slice(start, start + count)
            logits[rows] -= peaks[rows, None]
            logprobs[rows] -= np.log(np.exp(logits[rows], out=logits[rows]).sum(1))
        return Scores(logprobs, likeliest == targets if greedy else np.empty(0, np.bool_))

    def future(self, checkpoint: Checkpoint, *, exact: bool = False) -> "NativeFuture":
        return NativeFuture(self._model, checkpoint, exact)

    def _feed(
        self, run: Callable[..., None], cache: NativeCache, feeds: Sequence[Feed], width: int
    ) -> np.ndarray:
        results = np.empty((sum([feed.outputs for feed in feeds]), width), np.float32)
        if not cache.saved:
            run(cache.memory, feeds, (), results)
            return results
        with cache.saved.plan(feeds) as spans:
            run(cache.memory, [span[:4] for span in spans], [span[4:] for span in spans], results)
        return results


class NativeFuture:
    """The future-token heads. Unless `exact` they are in int8, whatever the model is in."""

    def __init__(self, model: _inference.Model, checkpoint: Checkpoint, exact: bool) -> None:
        self.count = checkpoint.future_tokens
        arrays = {name: as_float32(entry) for name, entry in entries(checkpoint.future).items()}
        matrices = {name: arrays.pop(name) for name in list(arrays) if name.endswith(".weight")}
        if exact:
            arrays |= _in_tiles(matrices, threads=1)
        else:
            for name, matrix in matrices.items():
                arrays |= {name.removesuffix("weight") + part: a for part, a in _in_int8(matrix).items()}
        self._model = model
        self._heads = _inference.Future(checkpoint.arch.width, self.count, _aligned(arrays))

    def __call__(self, index: int, states: np.ndarray, tokens: list[int]) -> np.ndarray:
        following = np.empty(states.shape, np.float32)
        self._model.future(self._heads, index, np.ascontiguousarray(states), tokens, following)
        return following


def native_arrays(
    checkpoint: Checkpoint, threads: int = 1, *, in_shorts: bool = False, merged: bool = False
) -> dict[str, np.ndarray]:
    """The weights as the C++ reads them. Quantised and 16-bit matrices are read where they lie.

    `in_shorts` rounds the blocks' matrices to 16-bit integers, unless they are quantised.
    `merged` keeps the checkpoint's own adapters in its matrices, which leaves room for others beside them.
    """
    arch, weights = checkpoint.arch, entries(checkpoint.weights)
    if checkpoint.quantization is None:
        matrices = {
            name: w
            for name, w in weights.items()
            if len(w.shape) == 2 and name.endswith(".weight") and name != "position_embedding.weight"
        }
        arrays = {name: as_float32(w) for name, w in weights.items() if name not in matrices}
        for name in [name for name in matrices if in_shorts and name.startswith("blocks.")]:
            parts = _in_shorts(as_float32(matrices.pop(name)))
            arrays |= {name.removesuffix("weight") + part: array for part, array in parts.items()}
        if arch.matrix_parameters >= _FEWEST_IN_PLACE:
            matrices |= {} if merged else _unmerged(matrices)
            for name in [name for name, w in matrices.items() if _is_half(w)]:
                arrays |= _in_place(name.removesuffix(".weight"), matrices.pop(name))
        arrays |= _in_tiles(matrices, threads)
    else:
        arrays = {name: as_array(w) for name, w in weights.items()}
    is_rope = arch.positions == "rope"
    frequencies = rope_frequencies(arch) if is_rope else inverse_frequencies(arch.width, SINUSOID_THETA)
    return _aligned(arrays | {"frequencies": frequencies.flatten()})


def _adapter_arrays(adapters: Adapters, arch: Architecture) -> dict[str, np.ndarray]:
    shapes = model_tensors(arch)
    matrices: dict[str, np.ndarray] = {}
    for layer in dict.fromkeys(spec.layer for spec in adapters.specs.values()):
        matrices |= _named_adapter(layer, *adapters.joined(layer, shapes[f"{layer}.weight"].shape[0]))
    return _in_tiles(matrices, threads=1)


def _named_adapter(layer: str, a: np.ndarray, b: np.ndarray) -> dict[str, np.ndarray]:
    return {f"{layer}.adapter_a": a, f"{layer}.adapter_b": b}


def _unmerged(matrices: Mapping[str, Any]) -> dict[str, Any]:
    """Each 16-bit base and its small adapter, in place of their sum, which would need float32."""
    found: dict[str, Any] = {}
    for name, w in matrices.items():
        if isinstance(w, Deferred) and w.low_rank and name.startswith("blocks.") and _is_half(w.base):
            a, b = w.low_rank()
            if a.size + b.size <= _LARGEST_ADAPTER * math.prod(w.shape):
                found |= {name: w.base} | _named_adapter(name.removesuffix(".weight"), a, b)
    return found


def _is_half(entry: Any) -> bool:
    return type_name(entry) in ("bfloat16", "float16")


def _in_place(layer: str, matrix: Any) -> dict[str, np.ndarray]:
    """The bits of a 16-bit matrix's parts, each named by its type and its first row."""
    parts = as_parts(matrix)
    firsts = accumulate(map(len, parts), initial=0)
    return {
        f"{layer}.{type_name(matrix)}.{first}": part.view(np.uint16)
        for first, part in zip(firsts, parts, strict=False)
    }


def _aligned(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    # Some files put floats at odd addresses.
    return {name: np.require(array, requirements=("C", "A")) for name, array in arrays.items()}


def _zeros_on_a_line(size: int, dtype: type) -> np.ndarray:
    """An array that starts on a line of the CPU's cache."""
    memory: np.ndarray = np.zeros(size + 64, dtype)
    return memory[-memory.ctypes.data % 64 // memory.itemsize :][:size]


def _in_tiles(matrices: Mapping[str, Any], threads: int) -> dict[str, np.ndarray]:
    """Each (rows, columns) matrix as float32 of shape (tiles, columns, TILE), padded with zeros."""
    if not matrices:
        return {}
    from concurrent.futures import ThreadPoolExecutor

    sizes = [math.ceil(matrix.shape[0] / TILE) * TILE * matrix.shape[1] for matrix in matrices.values()]
    # One block from NumPy, which asks the system for huge pages.
    parts = np.split(_zeros_on_a_line(sum(sizes), np.float32), np.cumsum(sizes))
    tiled = {
        name: part.reshape(-1, matrix.shape[1], TILE)
        for (name, matrix), part in zip(matrices.items(), parts, strict=False)
    }

    def fill(name: str) -> None:
        matrix, target = as_float32(matrices[name]), tiled[name]
        whole, left = divmod(len(matrix), TILE)
        target[:whole] = matrix[: whole * TILE].reshape(whole, TILE, matrix.shape[1]).swapaxes(1, 2)
        target[whole:, :, :left] = matrix[whole * TILE :].T

    with ThreadPoolExecutor(threads) as pool:  # NumPy copies without the GIL
        list(pool.map(fill, matrices))
    return tiled


@np.errstate(all="ignore")  # a NaN stays in its row's scale, and the caller reports it in the logits
def _in_shorts(matrix: np.ndarray) -> dict[str, np.ndarray]:
    """A matrix as 16-bit integers, which is about as exact as float16. Each row's codes have one length."""
    padded = np.pad(matrix, ((0, -len(matrix) % TILE), (0, matrix.shape[1] % 2)))
    scales = np.sqrt(np.einsum("rc,rc->r", padded, padded) + 1e-30) / _LENGTH_IN_SHORTS
    padded /= scales[:, None]
    codes = padded.round(out=padded).astype(np.int16, order="C").view(np.int32)  # pairs of columns
    tiles = _zeros_on_a_line(codes.size, np.int32).reshape(len(codes) // TILE, -1, TILE, 1)
    tiles[..., 0] = codes.reshape(len(tiles), TILE, -1).swapaxes(1, 2)
    return {"shorts": tiles.view(np.int16), "row_scales": scales}


@np.errstate(all="ignore")  # a broken head only drafts badly
def _in_int8(matrix: np.ndarray) -> dict[str, np.ndarray]:
    """The state of a `QuantizedLinear`, by plain rounding, which is good enough for a draft."""
    rows, columns = matrix.shape
    padded = np.pad(matrix, ((0, -rows % TILE), (0, -columns % GROUP)))
    groups = padded.reshape(len(padded) // TILE, TILE, -1, GROUP)
    scales = (np.abs(groups).max(-1, keepdims=True) / 127).astype(np.float16)
    codes = (np.nan_to_num(groups / scales).round().clip(-127, 127) + 128).astype(np.uint8)
    quads = codes.reshape(*codes.shape[:3], GROUP // 4, 4).transpose(3, 0, 2, 1, 4)  # see `pack`
    return {
        "codes": quads.reshape(*quads.shape[:3], 4 * TILE),
        "scales": scales[..., 0].swapaxes(1, 2),
        "column_scales": np.ones(columns, np.float32),
        "mean_row": np.zeros(columns, np.float32),
        "center": np.zeros(columns, np.float32),
        "bias": np.zeros(rows, np.float32),
    }
