"""Mooncake evicts nothing that was just looked up. So to keep pages there, look them up again and again."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from kvrelay.pool.stores.base import StoreError

_RENEW_SECONDS = 0.3
_CLOSE_SECONDS = 0.5
_KEYS_PER_CALL = 4096

ListKeys = Callable[[], list[str]]
LookUp = Callable[[Sequence[str]], object]


class Leases:
    def __init__(self) -> None:
        self._holders: list[tuple[ListKeys, LookUp]] = []
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._renew, name="kvrelay-leases", daemon=True)
        self._thread.start()

    def renew(self, list_keys: ListKeys, look_up: LookUp) -> None:
        """From now on. Both are called on another thread."""
        self._holders.append((list_keys, look_up))

    def close(self) -> bool:
        """Gives whether the last renewal has returned."""
        self._closed.set()
        self._thread.join(_CLOSE_SECONDS)
        return not self._thread.is_alive()

    def _renew(self) -> None:
        while not self._closed.wait(_RENEW_SECONDS):
            for list_keys, look_up in self._holders:
                keys = list_keys()
                with suppress(StoreError):
                    for first in range(0, len(keys), _KEYS_PER_CALL):
                        look_up(keys[first : first + _KEYS_PER_CALL])
