"""Which tokens a draw may choose from, when several of a request's fields have a say."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvrelay.core.step import Draw

Mask = NDArray[np.bool_]


def narrowed(mask: Mask, draw: Draw) -> Mask:
    """`mask` is what a grammar allows, and is changed. The result is empty if the fields contradict each other."""
    if draw.forced is not None and mask[draw.forced]:
        return _only([draw.forced], len(mask))
    if draw.params.allowed_token_ids is not None:
        mask &= _only(draw.params.allowed_token_ids, len(mask))
    mask[list(draw.forbidden)] = False
    unbanned = mask.copy()
    unbanned[list(draw.banned)] = False
    return unbanned if unbanned.any() else mask


def _only(tokens: Sequence[int], size: int) -> Mask:
    mask = np.zeros(size, np.bool_)
    mask[list(tokens)] = True
    return mask
