"""Keeps pages in Mooncake for as long as requests have asked, by renewing their leases.

A soft pin would not do. It can be set only by writing the page, and nothing bounds how much of the pool is pinned.
"""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count

from kvrelay.core.eviction import Priority
from kvrelay.pool.stores.base import StoreError

_RENEW_SECONDS = 0.4
_CLOSE_SECONDS = 0.5
_MAX_PAGES = 1 << 16
_KEYS_PER_CALL = 4096


class KeptPages:
    def __init__(self, lease: Callable[[Sequence[str]], object], max_pages: int) -> None:
        self._lease, self._max_pages = lease, min(max_pages, _MAX_PAGES)
        self._pages: dict[str, tuple[Priority, int]] = {}
        """With when each was last asked for."""
        self._ages, self._lock, self._closed = count(), threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._renew, name="kvrelay-kept", daemon=True)
        self._thread.start()

    def add(self, keys: Sequence[str], priority: Priority) -> None:
        """Past the bound, pages are let go from the lowest priority on, and then from the oldest and the tails."""
        with self._lock:
            for key in reversed(keys):
                before, _ = self._pages.get(key, (priority, 0))
                self._pages[key] = Priority(*map(max, before, priority)), next(self._ages)
            if len(self._pages) > self._max_pages:
                self._expire()
                ranked = sorted(self._pages.items(), key=lambda item: (item[1][0].level, item[1][1]), reverse=True)
                self._pages = dict(ranked[: self._max_pages])

    def close(self) -> bool:
        """Gives whether the last renewal has returned."""
        self._closed.set()
        self._thread.join(_CLOSE_SECONDS)
        return not self._thread.is_alive()

    def _renew(self) -> None:
        while not self._closed.wait(_RENEW_SECONDS):
            with self._lock:
                self._expire()
                keys = list(self._pages)
            with suppress(StoreError):
                for first in range(0, len(keys), _KEYS_PER_CALL):
                    self._lease(keys[first : first + _KEYS_PER_CALL])

    def _expire(self) -> None:
        now = time.monotonic()
        self._pages = {key: entry for key, entry in self._pages.items() if entry[0].expires_at > now}
