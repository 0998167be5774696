"""What a pin is in any store, and the quota on pins."""

from collections.abc import Sequence
from typing import Protocol

from kvrelay.errors import KvRelayError
from kvrelay.system.sizes import format_size

PINNED_SHARE = 0.25
"""Of a pool's size."""
MAX_PINNED_KEYS = 1 << 18
"""Summed over all pins, which may share pages."""


class OverQuota(KvRelayError):
    """Nothing was pinned."""


def check_quota(pinned_bytes: int, max_bytes: int, num_keys: int) -> None:
    if pinned_bytes > max_bytes:
        raise OverQuota(f"pins would hold {format_size(pinned_bytes)}, and their quota is {format_size(max_bytes)}")
    if num_keys > MAX_PINNED_KEYS:
        raise OverQuota(f"pins would list more than {MAX_PINNED_KEYS} pages")


class Pinning(Protocol):
    """Its calls block."""

    def pin(self, name: str, keys: Sequence[str], seconds: float, max_bytes: int) -> set[str]:
        """In place of an earlier pin of that name. Gives those of `keys` that are stored."""
        ...

    def release(self, name: str, keys: Sequence[str]) -> int:
        """Gives the number of pages that the pin held. `keys` are those of the prefix that was named."""
        ...
