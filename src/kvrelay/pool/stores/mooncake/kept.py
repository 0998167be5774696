"""The pages whose leases are renewed for as long as requests have asked.

A soft pin would not do. It can be set only by writing the page, and nothing bounds how much of the pool is pinned.
"""

import threading
import time
from collections.abc import Sequence
from itertools import count

from kvrelay.core.eviction import Priority

_MAX_PAGES = 1 << 16


class KeptPages:
    def __init__(self, max_pages: int) -> None:
        self._max_pages = min(max_pages, _MAX_PAGES)
        self._pages: dict[str, tuple[Priority, int]] = {}
        """With when each was last asked for."""
        self._ages, self._lock = count(), threading.Lock()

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

    def keys(self) -> list[str]:
        with self._lock:
            self._expire()
            return list(self._pages)

    def _expire(self) -> None:
        now = time.monotonic()
        self._pages = {key: entry for key, entry in self._pages.items() if entry[0].expires_at > now}
