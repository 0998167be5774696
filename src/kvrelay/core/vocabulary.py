"""The one check that token ids are the model's."""

import reprlib
from array import array
from collections.abc import Collection

import numpy as np

from kvrelay.errors import RequestError


def check_ids(field: str, tokens: Collection[int], vocab_size: int) -> None:
    if tokens and not _are_below(tokens, vocab_size):
        bad = reprlib.repr(next(token for token in tokens if not 0 <= token < vocab_size))
        raise RequestError(field, f"{field} has token id {bad}, outside the vocabulary of {vocab_size}")


def _are_below(tokens: Collection[int], limit: int) -> bool:
    """Four times as fast as Python's `min` and `max`, which take a millisecond for a long prompt."""
    try:
        return bool(np.frombuffer(array("I", tokens), np.uint32).max() < limit)
    except OverflowError:  # negative, or beyond 32 bits
        return False
