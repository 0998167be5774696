"""Which tokens a draw may choose from, when several of a request's fields have a say. A mask has a bit for each."""

from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kvrelay.core.layout import ceil_div
from kvrelay.core.step import Draw

Mask = NDArray[np.int32]
_MAX_KEPT = 512
_NO_TOKENS: frozenset[int] = frozenset()


class Limits(NamedTuple):
    """All that narrows a draw, but for its grammar. Draws with the same limits share a mask."""

    allowed: tuple[int, ...] = ()
    banned: frozenset[int] = frozenset()
    forbidden: frozenset[int] = frozenset()
    forced: int | None = None

    @classmethod
    def of(cls, draw: Draw) -> Self | None:
        allowed = draw.params.allowed_token_ids
        banned = draw.banned if draw.generated < draw.params.min_tokens else _NO_TOKENS
        if allowed or banned or draw.forbidden or draw.forced is not None:
            return cls(tuple(allowed or ()), banned, draw.forbidden, draw.forced)
        return None

    def narrow(self, mask: Mask, size: int) -> Mask:
        """`mask` is what a grammar allows. The result is empty if the fields contradict each other."""
        if self.forced is not None and allows(mask, self.forced):
            return _only((self.forced,), size)
        mask = mask & _only(self.allowed or range(size), size) & ~_only(self.forbidden, size)
        unbanned = mask & ~_only(self.banned, size)
        return unbanned if unbanned.any() else mask


@lru_cache(_MAX_KEPT)
def mask_of(limits: Limits, size: int) -> Mask:
    return limits.narrow(_only(range(size), size), size)


def allows(mask: Mask, token: int) -> bool:
    return bool(mask[token >> 5] >> (token & 31) & 1)


def num_words(size: int) -> int:
    return ceil_div(size, 32)


@lru_cache(_MAX_KEPT)
def _only(tokens: tuple[int, ...] | frozenset[int] | range, size: int) -> Mask:
    flags = np.zeros(32 * num_words(size), np.bool_)
    flags[list(tokens)] = True
    return np.packbits(flags, bitorder="little").view(np.int32)
