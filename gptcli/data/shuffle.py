"""A shuffle that needs no table, so its memory does not depend on how much is shuffled."""

import hashlib


def derive_seed(*parts: object) -> int:
    """An unrelated number below 2^53 for each combination of parts."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 11


def shuffled(index: int, count: int, key: int) -> int:
    """Where `index` goes in the permutation of range(count) that `key` picks."""
    bits = max(count.bit_length(), 4)
    mask = (1 << bits) - 1
    while True:
        # Each operation is one-to-one on numbers of this many bits, so the whole is too.
        for shift in (0, 11, 22, 33):
            index = (index + (key >> shift)) * 0x9E3779B97F4A7C15 & mask
            index ^= index >> bits // 2
        if index < count:  # otherwise follow the cycle on, until it comes back into range
            return index
