"""The checksum of one KV head of a page. It is part of the stored format; docs/format.md defines it.

    sum(word[i] * multiplier[i]) + seed + head * GOLDEN        modulo 2**64, over 32-bit words

Each position has its own odd, random-looking multiplier. So a change of one word always shows, and a swapped,
shifted or zeroed range escapes with a chance of about 2**-32 at worst. The seed ties the bytes to their key.
"""

import ctypes
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from kvrelay.core.layout import CHECKSUM_HEAD_STEP, CacheSpec
from kvrelay.kernels import native

GOLDEN = np.uint64(CHECKSUM_HEAD_STEP)


@cache
def multipliers(num_words: int) -> NDArray[np.uint64]:
    """The first outputs of SplitMix64 from state 0, made odd."""
    z = np.arange(1, num_words + 1, dtype=np.uint64) * GOLDEN
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    odd: NDArray[np.uint64] = (z ^ (z >> np.uint64(31))) | np.uint64(1)
    return odd


def bindings(seeds: Sequence[int], num_heads: int) -> NDArray[np.uint64]:
    """[pages, heads]: the term that does not depend on the bytes."""
    return np.array(seeds, dtype=np.uint64)[:, None] + np.arange(num_heads, dtype=np.uint64) * GOLDEN


def write_empty_page(spec: CacheSpec, address: int, seed: int) -> None:
    checksums = bindings([seed], spec.num_kv_heads).tobytes()
    ctypes.memset(address, 0, spec.kv_bytes)
    ctypes.memmove(address + spec.kv_bytes, checksums, len(checksums))


def weighted_sums(kv: NDArray[np.uint8], num_heads: int) -> NDArray[np.uint64]:
    """[heads], from the KV bytes of one page."""
    words = np.ascontiguousarray(kv).view("<u4").reshape(num_heads, -1)
    sums, factors = np.empty(num_heads, np.uint64), multipliers(words.shape[1])
    if library := native.library():
        native.check(library.weighted_sums(sums.ctypes.data, words.ctypes.data, factors.ctypes.data, *words.shape))
    else:
        np.einsum("hw,w->h", words, factors, dtype=np.uint64, out=sums)
    return sums
