"""A pool's memory with a folder on a disk under it.

Every page is written to both. So neither has to tell the other what it evicts, and the disk outlives the host.
"""

import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

from kvrelay.core.eviction import Priority
from kvrelay.pool.keys import plain_key
from kvrelay.pool.stores.base import Location, PageWrite, Read, Store, StoreError, Unwritable, Write

log = logging.getLogger(__name__)

T = TypeVar("T")

DISK = "disk"


class TwoLevelStore:
    """A disk that fails is left out, call by call. Faults of the memory are the pool's, as they are with no disk."""

    def __init__(self, memory: Store, disk: Store) -> None:
        self._memory, self._disk = memory, disk
        self._disk_takes_pages = True

    def contains(self, keys: Sequence[str]) -> list[bool]:
        """Asks the disk for all of them, or it would evict the pages that are used most."""
        on_disk = _or_else(lambda: self._disk.contains(_plain(keys)), [False] * len(keys))
        return [upper or lower for upper, lower in zip(self._memory.contains(keys), on_disk, strict=True)]

    def locate(self, keys: Sequence[str]) -> list[Location | None]:
        places = self._memory.locate(keys)
        if lacking := [index for index, place in enumerate(places) if place is None]:
            wanted = [keys[index] for index in lacking]
            found = _or_else(lambda: self._disk.locate(_plain(wanted)), [places[index] for index in lacking])
            for index, place in zip(lacking, found, strict=True):
                places[index] = place and Location(place.size, DISK, source="disk")
        return places

    def read(self, keys: Sequence[str], addresses: Sequence[int], size: int) -> list[Read]:
        results = self._memory.read(keys, addresses, size)
        if lacking := [index for index, result in enumerate(results) if result is Read.MISSING]:
            wanted, targets = [keys[index] for index in lacking], [addresses[index] for index in lacking]
            found = _or_else(lambda: self._disk.read(_plain(wanted), targets, size), [Read.MISSING] * len(lacking))
            for index, result in zip(lacking, found, strict=True):
                results[index] = result
        return results

    def write(self, pages: Sequence[PageWrite], size: int) -> list[Write]:
        """A page that the disk has is saved, even if the memory has no room for it."""
        try:
            in_memory = self._memory.write(pages, size)
        except Unwritable:
            self._write_to_disk(pages, size)
            raise
        on_disk = self._write_to_disk(pages, size)
        return [lower if lower is Write.DONE else upper for upper, lower in zip(in_memory, on_disk, strict=True)]

    def keep(self, keys: Sequence[str], priority: Priority) -> None:
        self._disk.keep(_plain(keys), priority)
        self._memory.keep(keys, priority)

    def remove(self, keys: Sequence[str]) -> None:
        self._disk.remove(_plain(keys))
        self._memory.remove(keys)

    def register(self, address: int, size: int) -> None:
        self._memory.register(address, size)

    def close(self, *, in_use: bool) -> None:
        self._disk.close(in_use=in_use)
        self._memory.close(in_use=in_use)

    def _write_to_disk(self, pages: Sequence[PageWrite], size: int) -> list[Write]:
        try:
            results = self._disk.write(
                [page._replace(key=plain_key(page.key)) if page.tenant else page for page in pages], size
            )
        except StoreError as error:
            if self._disk_takes_pages:
                log.warning("the pool's disk takes no pages, so they are saved to memory only: %s", error)
            self._disk_takes_pages = False
            return [Write.FAILED] * len(pages)
        if not self._disk_takes_pages:
            log.warning("the pool's disk takes pages again")
        self._disk_takes_pages = True
        return results


def _plain(keys: Sequence[str]) -> list[str]:
    """A folder records tenants itself, so its keys are the same under any memory."""
    return list(map(plain_key, keys))


def _or_else(call: Callable[[], T], fallback: T) -> T:
    try:
        return call()
    except StoreError:
        return fallback
