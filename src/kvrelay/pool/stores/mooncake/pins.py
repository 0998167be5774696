"""Pins in Mooncake, which knows only leases. They are this process's, and end with it."""

import time
from collections.abc import Sequence

from kvrelay.pool.pins import check_quota
from kvrelay.pool.stores.base import Store
from kvrelay.pool.stores.mooncake.leases import Leases


class LeasedPins:
    """One thread at a time may pin or release. The table is replaced and never changed, so that any may read it."""

    def __init__(self, store: Store, leases: Leases, page_bytes: int) -> None:
        self._store, self._page_bytes = store, page_bytes
        self._pins: dict[str, tuple[Sequence[str], float]] = {}
        leases.renew(self._keys, store.contains)

    def pin(self, name: str, keys: Sequence[str], seconds: float, max_bytes: int) -> set[str]:
        places = self._store.locate(keys) if keys else []
        stored = [key for key, place in zip(keys, places, strict=True) if place and place.source == "pool"]
        if stored:
            pins = self._live() | {name: (stored, time.monotonic() + seconds)}
            listed = [key for each, _ in pins.values() for key in each]
            check_quota(len(set(listed)) * self._page_bytes, max_bytes, len(listed))
            self._pins = pins
        return set(stored)

    def release(self, name: str, keys: Sequence[str]) -> int:
        pins = self._live()
        held, _ = pins.pop(name, ((), 0))
        self._pins = pins
        return len(held)

    def _live(self) -> dict[str, tuple[Sequence[str], float]]:
        now = time.monotonic()
        return {name: pin for name, pin in self._pins.items() if pin[1] > now}

    def _keys(self) -> list[str]:
        return list(dict.fromkeys(key for each, _ in self._live().values() for key in each))
