"""Calls that look at the cache or change what it keeps, and compute nothing."""

from dataclasses import dataclass, field
from typing import Literal

from kvrelay.core.request import CachedTokens


@dataclass(frozen=True, slots=True)
class Steering:
    """What to do with the prefix that a `Request` names. To `delete` an empty one is to delete all of its salt."""

    action: Literal["lookup", "pin", "release", "delete"]
    ttl_seconds: float = 0


@dataclass(frozen=True, slots=True)
class Refusal:
    kind: Literal["invalid", "over_quota", "unavailable"]
    message: str
    field: str = ""


@dataclass(frozen=True, slots=True)
class Steered:
    request_id: int
    cached: CachedTokens = field(default_factory=CachedTokens)
    """What a lookup found."""
    count: int = 0
    """The tokens that were pinned, or the pages that were released or deleted."""
    notes: tuple[str, ...] = ()
    refusal: Refusal | None = None
