"""The folder as a `Store`: pages lie in slots of a few large files, and a SQLite index says which is where.

A write claims slots, fills them, and then publishes them. Readers take no lock: a slot that is reused under one fails
its checksum.
"""

import errno
import logging
import os
import shutil
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from itertools import compress
from pathlib import Path

from kvrelay.core.eviction import Priority
from kvrelay.errors import ConfigError
from kvrelay.pool.memory import Pinner
from kvrelay.pool.stores.base import (
    Location,
    Mapped,
    PageWrite,
    Read,
    StoreError,
    Unwritable,
    Write,
    is_kept,
    keep_as_asked,
)
from kvrelay.pool.stores.folder import database
from kvrelay.pool.stores.folder.access import Private, Shared
from kvrelay.pool.stores.folder.files import Extent
from kvrelay.pool.stores.folder.index import Claim, stored_limit
from kvrelay.pool.stores.folder.migration import OLD_LAYOUT, migrate, old_limit
from kvrelay.pool.stores.folder.pages import NewPage, Pages
from kvrelay.pool.stores.folder.session import DATA, INDEX, MEMBERS, Session
from kvrelay.system.memory import available_memory, is_in_memory, memory_limit
from kvrelay.system.sizes import GIB, format_size

log = logging.getLogger(__name__)

LAYOUT = "kvrelay-v2"
_AUTO_MAX_BYTES = 32 * GIB
_BRIEF_SECONDS = 0.25
"""How long a call waits for a change that can also be made later."""
_SLACK = 1.05
"""Slots are a little larger than pages, so a version 1 folder that was full ends up just over its limit."""
_CLOCK_STEP_NS = 10**7
_FOREVER = 2**63 - 1
_FAULTS = (OSError, sqlite3.Error)


class FolderStore:
    def __init__(
        self,
        path: Path,
        max_bytes: int | None,
        *,
        shared: bool = False,
        pinner: Pinner | None = None,
        is_lower: bool = False,
    ) -> None:
        """With a `pinner`, a folder that is in memory is mapped, and its pages are read in place.

        One that `is_lower` lies under a pool's memory, and by default is larger.
        """
        self._path, self._root = path, path / LAYOUT
        self._session: Session | None = None
        self.num_evicted = 0
        """By this process. Only the thread that writes the index adds to it."""
        self._opening = threading.Lock()
        self._writer = ThreadPoolExecutor(1, "kvrelay-index")
        self._writer.submit(int)  # it starts now, since a thread inherits the priority of the one that starts it
        self._last_epoch = _measure_epoch()
        old = path / OLD_LAYOUT
        try:
            if not shared:
                Private(path, old, (old / "pages", old / "incoming")).check()
            self._access = (Shared if shared else Private)(path, self._root, (self._root / DATA, self._root / MEMBERS))
            self._access.make_folders()
            self._pinner = pinner if is_in_memory(self._root) else None
            self._default_max_bytes = default_limit(self._root, is_lower)
        except OSError as error:
            raise ConfigError(f"cannot use {path} as a pool: {error.strerror}") from None
        self._limit = max_bytes or old_limit(old)
        """The folder's, as last seen. It is set again if the folder is deleted."""
        self._start(max_bytes)
        if old.is_dir():
            self._migrate(old)

    @property
    def max_bytes(self) -> int:
        return self._limit or self._default_max_bytes

    @property
    def is_mapped(self) -> bool:
        return self._pinner is not None

    def contains(self, keys: Sequence[str]) -> list[bool]:
        with self._reporting(StoreError):
            if (session := self._open()) is None:
                return [False] * len(keys)
            with session.database.reading() as sql:
                found = Pages(sql).has(keys)
        _touch(session, list(compress(keys, found)))
        return found

    def find_mapped(self, keys: Sequence[str], size: int) -> Mapped:
        addresses = [0] * len(keys)
        with self._reporting(StoreError):
            if (session := self._open()) is None:
                return Mapped(addresses)
            with session.database.reading() as sql:
                places, files, starts = Pages(sql).starts(keys, size)
        mappings = session.files.mapped(set(files))
        for place, memory, start in zip(places, map(mappings.get, files), starts, strict=True):
            if memory and 0 <= start <= memory.size - size:
                addresses[place] = memory.address + start
        _touch(session, list(compress(keys, addresses)))
        return Mapped(addresses, mappings)

    def locate(self, keys: Sequence[str]) -> list[Location | None]:
        session, places = self._find(keys)
        mappings = session.files.mapped({place.file for place in places.values()}) if session else {}

        def location(place: Extent) -> Location:
            memory = mappings.get(place.file)
            if memory and 0 <= place.start <= memory.size - place.size:
                return Location(place.size, address=memory.address + place.start, anchor=memory)
            return Location(place.size)

        return [location(places[key]) if key in places else None for key in keys]

    def read(self, keys: Sequence[str], addresses: Sequence[int], size: int) -> list[Read]:
        session, places = self._find(keys)
        results = [Read.WRONG_SIZE if key in places else Read.MISSING for key in keys]
        wanted = [index for index, key in enumerate(keys) if key in places and places[key].size == size]
        if session:
            outcomes = session.files.read([places[keys[i]] for i in wanted], [addresses[i] for i in wanted])
            for index, outcome in zip(wanted, outcomes, strict=True):
                results[index] = outcome
        return results

    def write(self, pages: Sequence[PageWrite], size: int) -> list[Write]:
        """A page counts as used when its request began, less its block, so that no prompt evicts its own head."""
        now, epoch = time.monotonic(), self._epoch()
        new = [
            NewPage(page.key, page.address, epoch + round((page.begun_at or now) * 1e9) - page.block, page.tenant)
            for page in pages
        ]
        with self._reporting(Unwritable):
            try:
                results = self._save(new, size)
            except FileNotFoundError:  # it was deleted under us, and the next write makes it again
                if not pages:
                    self._access.make_folders()
                    raise
                return [Write.FAILED] * len(pages)
        keep_as_asked(self, pages)
        return results

    def keep(self, keys: Sequence[str], priority: Priority) -> None:
        if is_kept(priority) and (session := self._session):
            until = int(min(_FOREVER, time.time_ns() + (priority.expires_at - time.monotonic()) * 1e9))
            session.note(lambda index: index.keep(keys, priority.level, until), _BRIEF_SECONDS)

    def remove(self, keys: Sequence[str]) -> None:
        if session := self._session:
            session.note(lambda index: index.remove(keys), _BRIEF_SECONDS)

    def register(self, address: int, size: int) -> None:
        """Files need no notice."""

    def close(self, *, in_use: bool) -> None:
        if session := self._session:
            wait([session.close(in_use=in_use)], _BRIEF_SECONDS)
            session.files.wait_until_unpinned()
        self._writer.shutdown(wait=False)

    def _epoch(self) -> int:
        """The Unix time of `time.monotonic`'s zero. It changes only with the clock, as jitter would mix up blocks."""
        if abs((epoch := _measure_epoch()) - self._last_epoch) > _CLOCK_STEP_NS:
            self._last_epoch = epoch
        return self._last_epoch

    def _start(self, asked: int | None) -> None:
        """A folder that is full, read-only or locked does not stop a server. Its pages may still hit."""
        try:
            with self._reporting(StoreError):
                self._limit, held = self._open_to_write().change(lambda index: index.ask_for_limit(asked))
        except StoreError as error:
            log.warning("cannot write to %s", error)
            return
        if asked and (size := max(held, self.max_bytes)) > asked * _SLACK:
            sizes, advice = map(format_size, (size, asked)), "to make it smaller, stop its servers and delete it"
            log.warning("%s keeps its size of %s, though max_size is %s; %s", self._path, *sizes, advice)

    def _migrate(self, old: Path) -> None:
        try:
            with self._reporting(StoreError):
                migrate(old, self._save)
        except StoreError as error:
            log.warning("some pages are still in %s, and miss until a later start moves them: %s", old, error)

    def _find(self, keys: Sequence[str]) -> tuple[Session | None, dict[str, Extent]]:
        with self._reporting(StoreError):
            if (session := self._open()) is None:
                return None, {}
            with session.database.reading() as sql:
                return session, Pages(sql).find(keys)

    def _save(self, pages: Sequence[NewPage], size: int, extra_bytes: int = 0) -> list[Write]:
        session, unique = self._open_to_write(), list({page.key: page for page in pages}.values())
        claim = session.change(lambda index: self._counted(index.claim(unique, size, extra_bytes=extra_bytes)))
        try:
            if claim.places:
                session.files.write(list(claim.places.values()), [page.address for page in claim.places])
                session.change(lambda index: index.publish(claim))
        except BaseException:
            session.abandon(claim)
            raise
        return [claim.refused.get(page.key, Write.DONE) for page in pages]

    def _counted(self, claim: Claim) -> Claim:
        self.num_evicted += claim.num_evicted
        return claim

    def _open_to_write(self) -> Session:
        if (session := self._open()) is None:
            self._access.make_folders()  # deleting the folder is how a pool is reset
            database.create(self._root / INDEX, self._access)
            if (session := self._open()) is None:
                raise FileNotFoundError(errno.ENOENT, "the index was deleted")
        if not os.access(self._root / DATA, os.W_OK, effective_ids=True):  # our open files would not tell
            self._access.make_folders()
            raise OSError(errno.EROFS, "the folder is read-only")
        return session

    def _open(self) -> Session | None:
        """None if there is no index. Checks each time, since anybody may make a folder in place of a deleted one."""
        self._access.check()
        if (session := self._session) and session.database.is_current:
            return session
        with self._opening:
            if self._session is session:
                self._session = None
                if session:
                    self._retire(session)
                with suppress(FileNotFoundError):
                    self._session = self._begin()
            return self._session

    def _retire(self, session: Session) -> None:
        with suppress(*_FAULTS), session.database.reading() as sql:
            self._limit = stored_limit(sql) or self._limit
        session.close(in_use=False)

    def _begin(self) -> Session:
        session = Session(self._root, self._access, self._writer, self._default_max_bytes)
        limit = self._limit
        session.note(lambda index: index.join(limit))
        if self._pinner:
            session.files.keep_mapped(self._pinner, session.list_files)
        return session

    @contextmanager
    def _reporting(self, kind: type[StoreError]) -> Iterator[None]:
        try:
            yield
        except _FAULTS as error:
            if database.is_damage(error):
                log.warning("the index of %s is damaged, so the pool starts empty", self._path)
                with suppress(OSError):
                    (self._root / INDEX).unlink()
            raise kind(f"{self._path}: {getattr(error, 'strerror', None) or error}") from None


def _touch(session: Session, keys: list[str]) -> None:
    if keys:
        now = time.time_ns()
        session.note(lambda index: index.pages.touch(keys, now))


def _measure_epoch() -> int:
    """The best of three, since the thread may be interrupted between the two clocks."""
    return max(time.time_ns() - time.monotonic_ns() for _ in range(3))


def default_limit(root: Path, is_lower: bool) -> int:
    # From the file system's size and not its free space, so that all servers agree.
    limit = min(_AUTO_MAX_BYTES * (8 if is_lower else 1), shutil.disk_usage(root).total // 4)
    if not is_in_memory(root):
        return limit
    # Such pages are charged to the writer's cgroup and cannot be dropped, so too many get the server killed.
    stored = sum(file.stat().st_size for file in (root / DATA).iterdir())
    return min(limit, memory_limit() // 4, stored + available_memory() // 2)
