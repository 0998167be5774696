"""The host and disk tiers: a store that is private to one server, and that pages reach when they are evicted."""

import os
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

from kvrelay.core.eviction import EvictionQueue, Priority
from kvrelay.errors import ConfigError
from kvrelay.pool.inspection import Deletion
from kvrelay.pool.memory import HostMemory, Pinner
from kvrelay.pool.stores.base import Location, PageWrite, Read, Write, view

_REMEMBERED_SECONDS = 600
"""How long a deletion is remembered. No save is under way for so long."""


class _Entry(NamedTuple):
    slot: int
    priority: Priority
    tenant: str | None


class _Lease:
    """While one is referred to, its page is being read and stays where it is."""


class _Slots:
    """Which key has which page-sized slot of one tier."""

    def __init__(self, count: int, leases: WeakValueDictionary[str, _Lease]) -> None:
        self._leases = leases
        self._count = count
        self._free: list[int] = []
        self._order: EvictionQueue[str] = EvictionQueue(time.monotonic)
        self.by_key: dict[str, _Entry] = {}

    def touch(self, key: str) -> bool:
        if key in self.by_key:
            self._order.push(key, self.by_key[key].priority)
        return key in self.by_key

    def add(self, page: PageWrite) -> int | None:
        """A slot for `page`, if one is free."""
        if len(self.by_key) == self._count:
            return None
        slot = self._free.pop() if self._free else len(self.by_key)
        self.by_key[page.key] = _Entry(slot, page.priority, page.tenant)
        self._order.push(page.key, page.priority)
        return slot

    def victim(self) -> str | None:
        """The key that must go before another can be added."""
        for _ in range(len(self._order) if len(self.by_key) == self._count else 0):
            key = self._order.pop()
            if key not in self._leases:
                return key
            self.touch(key)
        return None

    def remove(self, key: str) -> None:
        if key in self.by_key:
            self._free.append(self.by_key.pop(key).slot)
            self._order.discard(key)


class TierStore:
    """Pages enter at the host tier, are read from there in place, and move to the disk when it is full."""

    def __init__(self, page_bytes: int, host_bytes: int, disk_bytes: int, disk_path: Path | None, pinner: Pinner):
        self._size = page_bytes
        self.evictions = {"host": 0, "disk": 0}
        self._lock = threading.Lock()
        self._deleted_at: dict[str, float] = {}
        self._leases: WeakValueDictionary[str, _Lease] = WeakValueDictionary()
        self._host = _Slots(host_bytes // page_bytes, self._leases)
        self._disk = _Slots(disk_bytes // page_bytes, self._leases)
        self._memory = HostMemory.allocate(max(1, host_bytes), pinner)
        self._file = _open_unnamed(disk_path) if disk_path and disk_bytes else -1

    def contains(self, keys: Sequence[str]) -> list[bool]:
        with self._lock:
            return [self._host.touch(key) or self._disk.touch(key) for key in reversed(keys)][::-1]

    def locate(self, keys: Sequence[str]) -> list[Location | None]:
        with self._lock:
            return [self._locate(key) for key in keys]

    def read(self, keys: Sequence[str], addresses: Sequence[int], size: int) -> list[Read]:
        return [self._read_from_disk(key, view(address, size)) for key, address in zip(keys, addresses, strict=True)]

    def write(self, pages: Sequence[PageWrite], size: int) -> list[Write]:
        return [self._write(page) for page in pages]

    def keep(self, keys: Sequence[str], priority: Priority) -> None:
        """A page brings its priority with it, when the device evicts it."""

    def remove(self, keys: Sequence[str]) -> None:
        with self._lock:
            for key in keys:
                self._host.remove(key)
                self._disk.remove(key)

    def clear(self) -> None:
        self.remove([*self._host.by_key, *self._disk.by_key])

    def delete_pages(self, keys: Sequence[str]) -> Deletion:
        count = sum(self.contains(keys))
        self.remove(keys)
        return Deletion(deleted_pages=count)

    def delete_tenant(self, tenant: str) -> Deletion:
        """Pages that are on their way down are declined."""
        with self._lock:
            now = time.monotonic()
            self._deleted_at = {each: at for each, at in self._deleted_at.items() if at > now - _REMEMBERED_SECONDS}
            self._deleted_at[tenant] = now
            keys = [key for key, entry in (self._host.by_key | self._disk.by_key).items() if entry.tenant == tenant]
        return self.delete_pages(keys)

    def register(self, address: int, size: int) -> None:
        """Copies need no notice."""

    def close(self, *, in_use: bool) -> None:
        if self._file >= 0 and not in_use:
            os.close(self._file)

    def _locate(self, key: str) -> Location | None:
        if key not in self._host.by_key and key not in self._disk.by_key:
            return None
        lease = self._leases.setdefault(key, _Lease())
        if key in self._host.by_key:
            return Location(self._size, "host", self._address(self._host.by_key[key].slot), lease, "host")
        return Location(self._size, "disk", None, lease, "disk")

    def _read_from_disk(self, key: str, buffer: memoryview) -> Read:
        with suppress(KeyError, OSError):
            if os.preadv(self._file, [buffer], self._disk.by_key[key].slot * self._size) == self._size:
                return Read.DONE
        return Read.MISSING

    def _write(self, page: PageWrite) -> Write:
        with self._lock:
            if page.tenant in self._deleted_at and (page.begun_at or 0) <= self._deleted_at[page.tenant]:
                return Write.DECLINED
            if self._host.touch(page.key) or self._disk.touch(page.key):
                return Write.DONE
            if (victim := self._host.victim()) is not None:
                slot, priority, tenant = self._host.by_key[victim]
                self._write_to_disk(PageWrite(victim, "", self._address(slot), priority, tenant=tenant))
                self._host.remove(victim)
                self.evictions["host"] += 1
            if (free := self._host.add(page)) is None:
                return self._write_to_disk(page)
            view(self._address(free), self._size)[:] = view(page.address, self._size)
            return Write.DONE

    def _write_to_disk(self, page: PageWrite) -> Write:
        if (victim := self._disk.victim()) is not None:
            self._disk.remove(victim)
            self.evictions["disk"] += 1
        if (slot := self._disk.add(page)) is None:
            return Write.NO_ROOM
        with suppress(OSError):
            if os.pwrite(self._file, view(page.address, self._size), slot * self._size) == self._size:
                return Write.DONE
        self._disk.remove(page.key)
        return Write.FAILED

    def _address(self, slot: int) -> int:
        return self._memory.address + slot * self._size


def _open_unnamed(folder: Path) -> int:
    """A file with no name leaves nothing behind, however the server ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            return os.dup(file.fileno())
    except OSError as error:
        raise ConfigError(f"cannot use disk_cache_path {folder}: {error.strerror}") from None
