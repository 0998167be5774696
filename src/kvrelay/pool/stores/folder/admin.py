"""A folder as its operator sees it. Each call opens the index anew, and none creates a pool or joins one."""

import os
import shutil
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import accumulate
from pathlib import Path

import numpy as np

from kvrelay.core.retention import MAX_PRIORITY
from kvrelay.errors import ConfigError
from kvrelay.pool.inspection import Deletion, ModelPages, Page, Status
from kvrelay.pool.keys import plain_key
from kvrelay.pool.stores.base import Read, StoreError
from kvrelay.pool.stores.folder.access import Private
from kvrelay.pool.stores.folder.database import LOCK_SECONDS, Database, Sql
from kvrelay.pool.stores.folder.deletions import Deletions, erase
from kvrelay.pool.stores.folder.files import Extent, Files
from kvrelay.pool.stores.folder.index import stored_limit
from kvrelay.pool.stores.folder.members import Members
from kvrelay.pool.stores.folder.migration import OLD_LAYOUT
from kvrelay.pool.stores.folder.pages import IS_LISTED, Pages
from kvrelay.pool.stores.folder.pins import Pins
from kvrelay.pool.stores.folder.session import DATA, INDEX, MEMBERS
from kvrelay.pool.stores.folder.space import Space
from kvrelay.pool.stores.folder.store import LAYOUT
from kvrelay.system.sizes import MIB

_BATCH_PAGES = 1024
_BATCH_BYTES = 64 * MIB
"""Erased in one transaction, since servers cannot save meanwhile."""
_PAUSE_SECONDS = 0.02
_TOTALS = "count(*), coalesce(sum(size), 0)"


class FolderAdmin:
    def __init__(self, path: Path, *, shared: bool = False) -> None:
        self._is_shared = shared
        self._path, self._root, self._old = path, path / LAYOUT, path / OLD_LAYOUT
        access = self._access = Private(path, self._root, (self._root / DATA, self._root / MEMBERS))
        self._files, self._members = Files(self._root / DATA, access), Members(self._root / MEMBERS, access)

    def status(self) -> Status:
        now = time.time_ns()
        with self._open() as database, database.reading() as sql:
            query = f"SELECT {_TOTALS}, min(saved_at), max(saved_at), count(DISTINCT tenant) FROM pages"
            [(pages, size, oldest, newest, salts)] = sql.run(query).fetchall()
            kept = f"SELECT {_TOTALS} FROM pages WHERE kept_until > ? AND (priority > {MAX_PRIORITY}) = ?"
            [(pinned_pages, pinned_bytes)], [(_, kept_bytes)] = (sql.run(kept, now, pin).fetchall() for pin in (1, 0))
            by_prefix = f"SELECT rtrim(rtrim(key, '0123456789abcdef'), '-'), {_TOTALS} FROM pages GROUP BY 1"
            return Status(
                store="folder",
                pages=pages,
                used_bytes=size,
                max_bytes=stored_limit(sql),
                models=[ModelPages(key_prefix=key, pages=n, bytes=b) for key, n, b in sql.run(by_prefix).fetchall()],
                members=self._count_members(database),
                oldest_seconds=oldest and (now - oldest) / 1e9,
                newest_seconds=newest and (now - newest) / 1e9,
                salts=salts,
                pinned_pages=pinned_pages,
                pinned_bytes=pinned_bytes,
                kept_bytes=kept_bytes,
                notes=self._old_pages_note(),
            )

    def read_pages(self) -> Iterator[tuple[str, Page | None]]:
        with self._open() as database, database.reading() as sql:
            last = ""
            while rows := sql.rows("key", "pages WHERE key > ? ORDER BY key LIMIT ?", last, _BATCH_PAGES):
                for [last] in sorted(rows):
                    yield from self._read(Pages(sql), last)

    def pin(self, name: str, keys: Sequence[str], seconds: float, max_bytes: int) -> set[str]:
        with self._open() as database, _transaction(database) as sql:
            return Pins(sql, time.time_ns()).pin(name, keys, seconds, max_bytes)

    def release(self, name: str, keys: Sequence[str]) -> int:
        with self._open() as database, _transaction(database) as sql:
            return Pins(sql, time.time_ns()).release(name, keys)

    def delete_pages(self, keys: Sequence[str]) -> Deletion:
        with self._open() as database:
            with database.reading() as sql:
                stored = list(Pages(sql).find(list(map(plain_key, keys))))
            return Deletion(deleted_pages=self._delete(database, IS_LISTED, stored))

    def delete_all(self) -> Deletion:
        count = 0
        if has_old := self._old.is_dir():
            with self._reporting():
                if not self._is_shared:
                    Private(self._path, self._old, ()).check()
                count = sum(1 for _ in self._old.glob("pages/*"))
                shutil.rmtree(self._old)
        if (self._root / INDEX).exists() or not has_old:
            with self._open() as database:
                count += self._delete(database, "saved_at <= ?", self._newest(database))
                self._erase_holes(database)
        return Deletion(deleted_pages=count)

    def delete_tenant(self, tenant: str) -> Deletion:
        with self._open() as database:
            with _transaction(database) as sql:
                Deletions(sql, time.time_ns()).add(tenant)
                unknown = sql.value("SELECT count(*) FROM pages WHERE tenant IS NULL")
            count = self._delete(database, "saved_at <= ? AND tenant = ?", self._newest(database), tenant)
            self._erase_holes(database)
        note = (
            f"{unknown} pages have no salt on record, and were left. Their requests had none, "
            "or they were stored by version 0.1 or by an engine that does not pass the salt on."
        )
        return Deletion(deleted_pages=count, notes=[note] * bool(unknown) + self._old_pages_note())

    def _newest(self, database: Database) -> int:
        """Later pages are left, so that a deletion ends however busy the pool is."""
        with database.reading() as sql:
            return int(sql.value("SELECT coalesce(max(saved_at), 0) FROM pages"))

    def _delete(self, database: Database, condition: str, *values: object) -> int:
        """A page leaves the index only once it is erased, so this can be interrupted and run again."""
        count = 0
        while True:
            with _transaction(database) as sql:
                space = Space(sql, self._files)
                space.forget_lost_files()
                rows = sql.rows("key, size", f"pages WHERE {condition} LIMIT ?", *values, _BATCH_PAGES)
                keys = [key for key, _ in rows[: _batch_length([size for _, size in rows])]]
                slots = Pages(sql).remove(keys)
                erase(self._files, slots)
                space.free(slots)
            if not keys:
                return count
            count += len(keys)
            time.sleep(_PAUSE_SECONDS)

    def _erase_holes(self, database: Database) -> None:
        """Pages that were evicted earlier may still lie there."""
        with database.reading() as sql:
            files = sql.rows("id, size", "files")
        for file, size in files:
            for start in range(0, size, _BATCH_BYTES):
                end = start + _BATCH_BYTES
                with _transaction(database) as sql:
                    rest = "holes WHERE file = ? AND start < ? AND start + size > ?"
                    rows = sql.rows("start, size", rest, file, end, start)
                    holes = [(max(at, start), min(at + length, end)) for at, length in rows]
                    erase(self._files, [Extent(file, first, last - first) for first, last in holes])
                time.sleep(_PAUSE_SECONDS if holes else 0)
            with suppress(FileNotFoundError), (self._root / DATA / str(file)).open("rb") as data:
                os.fsync(data)

    def _read(self, pages: Pages, key: str) -> Iterator[tuple[str, Page | None]]:
        """Nothing for a page that is evicted meanwhile."""
        if place := pages.find([key]).get(key):
            page = np.empty(place.size, np.uint8)
            [result] = self._files.read([place], [page.ctypes.data])
            if pages.find([key]).get(key) == place:
                yield key, page if result is Read.DONE else None

    def _count_members(self, database: Database) -> int | None:
        """That takes the write lock, which a read-only folder or a frozen writer denies."""
        with suppress(OSError, sqlite3.Error), _transaction(database):
            return len(self._members.others())
        return None

    def _old_pages_note(self) -> list[str]:
        note = f"{self._old} was left out. It has pages of version 0.1, which the next server to start moves."
        return [note] if self._old.is_dir() else []

    @contextmanager
    def _open(self) -> Iterator[Database]:
        with self._reporting():
            if not self._is_shared:  # another user's index could have us overwrite any file that it links to
                self._access.check()
            if not (self._root / INDEX).exists():
                raise ConfigError(" ".join([f"{self._path} holds no pool's index.", *self._old_pages_note()]))
            with closing(Database(self._root / INDEX)) as database:
                yield database

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"{self._path}: {getattr(error, 'strerror', None) or error}") from None


@contextmanager
def _transaction(database: Database) -> Iterator[Sql]:
    with database.writing(time.monotonic() + LOCK_SECONDS) as sql:
        yield sql


def _batch_length(sizes: list[int]) -> int:
    return max(1, sum(total <= _BATCH_BYTES for total in accumulate(sizes)))
