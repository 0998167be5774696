"""Pins in a store that knows only leases. They are this process's, and end with it."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from kvrelay.errors import KvRelayError
from kvrelay.pool.background import Background
from kvrelay.pool.client import StoreClient
from kvrelay.pool.stores.base import StoreError
from kvrelay.system.sizes import format_size

PINNED_SHARE = 0.25
"""Of a pool's size."""
MAX_PINNED_KEYS = 1 << 18
"""Summed over all pins, which may share pages."""
_RENEW_SECONDS = 0.3
_KEYS_PER_CALL = 4096


class OverQuota(KvRelayError):
    """Nothing was pinned."""


def check_quota(pinned_bytes: int, max_bytes: int, num_keys: int) -> None:
    if pinned_bytes > max_bytes:
        raise OverQuota(f"pins would hold {format_size(pinned_bytes)}, and their quota is {format_size(max_bytes)}")
    if num_keys > MAX_PINNED_KEYS:
        raise OverQuota(f"pins would list more than {MAX_PINNED_KEYS} pages")


class LeasedPins:
    """Lives on the pool's loop."""

    def __init__(self, client: StoreClient, background: Background, page_bytes: int) -> None:
        self._client, self._background, self._page_bytes = client, background, page_bytes
        self._pins: dict[str, tuple[Sequence[str], float]] = {}
        self._is_renewing = False

    async def pin(self, name: str, keys: Sequence[str], seconds: float, max_bytes: int) -> set[str]:
        """Gives those of `keys` that are stored."""
        places = await self._client.locate(keys, self._client.timeout)
        stored = [key for key, place in zip(keys, places, strict=True) if place and place.source == "pool"]
        if stored:
            pins = self._live() | {name: (stored, self._client.now() + seconds)}
            listed = [key for each, _ in pins.values() for key in each]
            check_quota(len(set(listed)) * self._page_bytes, max_bytes, len(listed))
            self._pins = pins
            if not self._is_renewing:
                self._is_renewing = True
                self._background.start(self._renew())
        return set(stored)

    def release(self, name: str) -> int:
        self._pins = self._live()
        keys, _ = self._pins.pop(name, ((), 0))
        return len(keys)

    def _live(self) -> dict[str, tuple[Sequence[str], float]]:
        return {name: pin for name, pin in self._pins.items() if pin[1] > self._client.now()}

    async def _renew(self) -> None:
        while keys := list(dict.fromkeys(key for each, _ in self._live().values() for key in each)):
            with suppress(StoreError):
                for first in range(0, len(keys), _KEYS_PER_CALL):
                    await self._client.contains(keys[first : first + _KEYS_PER_CALL])
            await asyncio.sleep(_RENEW_SECONDS)
        self._is_renewing = False
