"""Measuring leakage: how much of the validation text also occurs in the training text.

Passages are sampled from the validation text. The training text is hashed in windows that begin at every
16th byte only, which is what makes this cheap. A passage is hashed at each of 16 offsets, so wherever it
stands in the training text, one of its windows meets one of those.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gptcli.data.corpus.parts import CorpusPart, contents
from gptcli.data.corpus.stores import Buffer

_WINDOW = 96  # bytes; longer than the phrases that texts share by chance
_STRIDE = 16
_PASSAGE = _WINDOW + _STRIDE - 1
_PASSAGES = 2048
_SAMPLE_BYTES = 1 << 19
_LONGEST_COPY = 1 << 22  # bytes; a longer document is not read into memory to compare it
_BLOCK_BYTES = 1 << 18
_FILTER_BITS = 20
_MIXERS = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], dtype=np.uint64)


def shared_share(training: CorpusPart, validation: CorpusPart, *, whole_documents: bool) -> float:
    """The share of the validation text's bytes that the training text has too, from 0 to 1.

    Texts shorter than a passage are looked for as documents, if `whole_documents`. So are examples, as
    those often share a system prompt.
    """
    sample = validation.subsample(_SAMPLE_BYTES)
    texts, examples = list(contents(sample.texts)), list(contents(sample.examples))
    long = [text for text in texts if len(text) >= _PASSAGE]
    shared = _share_of_passages(long, training.texts) * sum(map(len, long)) if long else 0.0
    if whole_documents:
        shared += _bytes_of_copies([text for text in texts if len(text) < _PASSAGE], training.texts)
        shared += _bytes_of_copies(examples, training.examples)
    return shared / max(sum(map(len, texts + examples)), 1)


def _bytes_of_copies(documents: list[bytes], training: Buffer) -> int:
    found = set(documents).intersection(contents(training, _LONGEST_COPY)) if documents else set()
    return sum(len(document) for document in documents if document in found)


def _share_of_passages(texts: list[bytes], training: Buffer) -> float:
    lengths = np.array([len(text) for text in texts])
    ends = np.cumsum(lengths)
    spots = np.unique(np.linspace(0, ends[-1] - 1, _PASSAGES).astype(np.int64))
    owners = np.searchsorted(ends, spots, side="right")
    starts = np.clip(spots - _PASSAGE // 2, (ends - lengths)[owners], ends[owners] - _PASSAGE)
    windows = sliding_window_view(np.frombuffer(b"".join(texts), np.uint8), _WINDOW)
    hashes = np.hstack([_hashes(windows[starts + offset].view("<u8")) for offset in range(_STRIDE)])
    wanted, places = np.unique(hashes.ravel(), return_inverse=True)
    return float(_found_in_training(wanted, training)[places].reshape(hashes.shape).any(axis=1).mean())


def _hashes(words: np.ndarray) -> np.ndarray:
    """A hash of the 96 bytes at every other 8-byte word. Neighbours share the hashes of their parts."""
    first, second, third = _MIXERS
    of_16 = words[..., ::2] * first + words[..., 1::2]
    of_32 = of_16[..., :-1] * second + of_16[..., 1:]
    return ((of_32[..., :-4] * third + of_32[..., 2:-2]) * third + of_32[..., 4:]) * third


def _found_in_training(wanted: np.ndarray, training: Buffer) -> np.ndarray:
    """For each of these sorted hashes, whether a window of the training text has it."""
    shift = np.uint64(64 - _FILTER_BITS)
    may_be_wanted = np.zeros(1 << _FILTER_BITS, dtype=np.bool_)  # spares most windows the search
    may_be_wanted[wanted >> shift] = True
    found = np.zeros(len(wanted), dtype=np.bool_)
    for start in range(0, len(training) - _WINDOW + 1, _BLOCK_BYTES):
        strides = min(len(training) - start, _BLOCK_BYTES + _WINDOW) // _STRIDE
        hashes = _hashes(np.frombuffer(training, "<u8", 2 * strides, start))
        hashes = hashes[may_be_wanted[(hashes >> shift).view(np.int64)]]
        places = np.searchsorted(wanted, hashes) % len(wanted)
        found[places[wanted[places] == hashes]] = True
    return found
