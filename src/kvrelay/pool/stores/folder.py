"""The embedded store: one file for each page, in a folder that any number of servers share.

A page is written under a temporary name and renamed, so it is whole or absent. Its modification time is its last
use. The folder's size is a counter under a file lock; a recount corrects it whenever it reaches the limit.
"""

import errno
import fcntl
import os
import secrets
import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from kvrelay.errors import ConfigError
from kvrelay.pool.stores.base import Location, PageWrite, Read, StoreError, Unwritable, Write, view
from kvrelay.pool.stores.folder_access import Private, Shared
from kvrelay.system.memory import available_memory, is_in_memory, memory_limit
from kvrelay.system.sizes import GIB

_LAYOUT = "kvrelay-v1"
_AUTO_MAX_BYTES = 32 * GIB
_FILL_AFTER_EVICTION = 0.9
"""Evicting in bulk spreads the cost of listing the folder over many writes."""
_LOCK_SECONDS = 1.0
_ABANDONED_AFTER_SECONDS = 60
_COUNTER_BYTES = 20


class _File(NamedTuple):
    used_ns: int
    size: int
    name: str


class FolderStore:
    def __init__(self, path: Path, max_bytes: int | None, *, shared: bool = False) -> None:
        self._root = path / _LAYOUT
        self._pages, self._incoming = self._root / "pages", self._root / "incoming"
        self._reserving = threading.Lock()
        """Our own writers queue here, so that a long recount by one does not time the others out."""
        try:
            self._access = (Shared if shared else Private)(path, self._root, (self._pages, self._incoming))
            self._access.make_folders()
            self.max_bytes = self._agree_on_limit(max_bytes)
            self._sweep_incoming()
        except OSError as error:
            raise ConfigError(f"cannot use {path} as a pool: {error.strerror}") from None

    def contains(self, keys: Sequence[str]) -> list[bool]:
        self._check()
        now = time.time_ns()
        # Earlier keys are heads, and are made younger than the tails behind them.
        return [self._touch(keys[index], now - index) for index in reversed(range(len(keys)))][::-1]

    def locate(self, keys: Sequence[str]) -> list[Location | None]:
        self._check()
        return [self._locate(key) for key in keys]

    def read(self, keys: Sequence[str], addresses: Sequence[int], size: int) -> list[Read]:
        return [self._read(key, view(address, size)) for key, address in zip(keys, addresses, strict=True)]

    def write(self, pages: Sequence[PageWrite], size: int) -> list[Write]:
        try:
            if not pages:
                self._probe()
            return self._write_all(pages, size)
        except FileNotFoundError as error:  # it was deleted under us, and the next write makes it again
            if pages:
                return [Write.FAILED] * len(pages)
            raise Unwritable(self._explain(error)) from None
        except OSError as error:
            raise Unwritable(self._explain(error)) from None

    def remove(self, keys: Sequence[str]) -> None:
        for key in keys:
            with suppress(OSError):
                self._path(key).unlink()

    def register(self, address: int, size: int) -> None:
        """Files need no notice."""

    def close(self, *, in_use: bool) -> None:
        """Nothing stays open between calls."""

    def _check(self) -> None:
        """Before each use, since anybody may make a folder of the same name once ours is deleted."""
        try:
            self._access.check()
        except OSError as error:
            raise StoreError(self._explain(error)) from None

    def _explain(self, error: OSError) -> str:
        return f"{self._root.parent}: {error.strerror or error}"

    def _probe(self) -> None:
        """Takes every step that a page would."""
        for temporary in self._reserve(1, 1):
            try:
                temporary.write_bytes(b"0")
                temporary.rename(self._path(temporary.name)).unlink()
            finally:
                temporary.unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        return self._pages / key

    def _touch(self, key: str, now_ns: int) -> bool:
        try:
            os.utime(self._path(key), ns=(now_ns, now_ns))
        except FileNotFoundError:
            return False
        except OSError:  # the folder is read-only, or the file is another user's and takes only the kernel's time
            with suppress(OSError):
                os.utime(self._path(key))
            return self._locate(key) is not None
        return True

    def _locate(self, key: str) -> Location | None:
        try:
            return Location(self._path(key).stat().st_size)
        except OSError:
            return None

    def _read(self, key: str, buffer: memoryview) -> Read:
        try:
            with self._path(key).open("rb") as file:
                return Read.DONE if file.readinto(buffer) == len(buffer) else Read.WRONG_SIZE
        except OSError:
            return Read.MISSING

    def _write_all(self, pages: Sequence[PageWrite], size: int) -> list[Write]:
        results = {page.key: Write.DONE for page in pages}
        new = [page for page in pages if not self._path(page.key).exists()]
        results.update({page.key: Write.NO_ROOM for page in new})
        try:
            temporaries = self._reserve(len(new), size)
        except TimeoutError:
            temporaries = []
        try:
            for page, temporary in zip(new, temporaries, strict=False):
                results[page.key] = self._write(page, temporary, size)
        except OSError:
            for temporary in temporaries:
                temporary.unlink(missing_ok=True)
            raise
        return [results[page.key] for page in pages]

    def _write(self, page: PageWrite, temporary: Path, size: int) -> Write:
        try:
            with os.fdopen(os.open(temporary, os.O_WRONLY | os.O_NOFOLLOW), "wb") as file:
                file.write(view(page.address, size))
            temporary.rename(self._path(page.key))
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            temporary.unlink(missing_ok=True)
            return self._make_room_on_disk()
        return Write.DONE

    def _reserve(self, count: int, size: int) -> list[Path]:
        """Temporary files of full size, so that a recount by another server sees writes that are under way."""
        count = min(count, self.max_bytes // size)
        if not count:
            return []
        self._access.make_folders()  # deleting the folder is how a pool is reset
        with self._reserving, self._locked() as counter:
            used = _get_count(counter)
            if used is None or used + count * size > self.max_bytes:
                used = self._evict_down_to(int(self.max_bytes * _FILL_AFTER_EVICTION) - count * size)
            count = max(0, min(count, (self.max_bytes - used) // size))
            _set_count(counter, used + count * size)
            paths = [self._incoming / secrets.token_hex(12) for _ in range(count)]
            for path in paths:
                with os.fdopen(self._access.open(path), "wb", buffering=0) as file:
                    file.truncate(size)
        return paths

    def _make_room_on_disk(self) -> Write:
        """The disk filled up before the limit did. New pages are worth more than the oldest ones."""
        with suppress(OSError), self._locked() as counter:
            used = sum(file.size for file in _list(self._pages))
            _set_count(counter, self._evict_down_to(int(used * _FILL_AFTER_EVICTION)))
        return Write.NO_ROOM

    def _evict_down_to(self, target: int) -> int:
        """Recount, remove the least recently used, and give the size."""
        used = self._sweep_incoming()  # first, so that a file renamed meanwhile is counted twice and not never
        pages = sorted(_list(self._pages))
        used += sum(file.size for file in pages)
        for file in pages:
            if used <= target:
                break
            self._path(file.name).unlink(missing_ok=True)
            used -= file.size
        return used

    def _sweep_incoming(self) -> int:
        """Remove what killed writers left, and give the size of the writes that are under way."""
        cutoff, used = time.time_ns() - _ABANDONED_AFTER_SECONDS * 10**9, 0
        for file in _list(self._incoming):
            if file.used_ns < cutoff:
                (self._incoming / file.name).unlink(missing_ok=True)
            else:
                used += file.size
        return used

    def _agree_on_limit(self, asked: int | None) -> int:
        """The folder remembers the last limit given, or a server that names none could evict most of a large pool."""
        remembered = self._root / "limit"
        if asked is not None:
            with os.fdopen(self._access.open(remembered), "w") as file:
                file.write(str(asked))
                file.truncate()
            return asked
        with suppress(OSError, ValueError):
            return int(remembered.read_text())
        return self._default_limit()

    def _default_limit(self) -> int:
        # From the file system's size and not its free space, so that all servers agree.
        limit = min(_AUTO_MAX_BYTES, shutil.disk_usage(self._root).total // 4)
        if not is_in_memory(self._root):
            return limit
        # Such pages are charged to the writer's cgroup and cannot be dropped, so too many get the server killed.
        stored = sum(file.size for file in _list(self._pages))
        return min(limit, memory_limit() // 4, stored + available_memory() // 2)

    @contextmanager
    def _locked(self) -> Iterator[int]:
        """Gives the counter's file. A frozen holder of the lock costs the others a save, not a thread."""
        counter = self._access.open(self._root / "size")
        deadline = time.monotonic() + _LOCK_SECONDS
        try:
            while not _try_lock(counter):
                if time.monotonic() > deadline:
                    raise TimeoutError("another server holds the folder's lock")
                time.sleep(0.002)
            yield counter
        finally:
            os.close(counter)


def _try_lock(file: int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _get_count(counter: int) -> int | None:
    digits = os.pread(counter, _COUNTER_BYTES, 0)
    return int(digits) if digits.isdigit() else None


def _set_count(counter: int, used: int) -> None:
    os.pwrite(counter, b"%0*d" % (_COUNTER_BYTES, used), 0)


def _list(folder: Path) -> Iterator[_File]:
    with os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                stat = entry.stat()
                yield _File(stat.st_mtime_ns, stat.st_size, entry.name)
