"""Keeps related requests where their cache is, until that place is much busier than another.

The router chooses among servers by this rule, and attention DP among ranks.
"""

from collections import OrderedDict
from typing import TypeVar

T = TypeVar("T")

LOAD_RATIO, LOAD_MARGIN = 1.25, 2


def keeps_affinity(load: int, least_load: int) -> bool:
    """Whether a place with `load` open requests is still worth going to for what it has cached."""
    return load <= LOAD_RATIO * least_load + LOAD_MARGIN


def remember(places: OrderedDict[bytes, T], key: bytes, place: T, limit: int) -> None:
    """Past `limit` keys, forgets the one that was remembered longest ago."""
    places[key] = place
    places.move_to_end(key)
    if len(places) > limit:
        places.popitem(last=False)
