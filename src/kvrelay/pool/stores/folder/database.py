"""The SQLite file of a folder. It has a write-ahead log, so that readers never wait for a writer."""

import errno
import fcntl
import json
import os
import sqlite3
import stat
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from importlib import resources
from pathlib import Path
from typing import Any

from kvrelay.pool.stores.folder.access import Access
from kvrelay.system.sizes import MIB

LOCK_SECONDS = 2.0
_MAX_LOG_BYTES = 256 * MIB
_SCHEMA = resources.files(__package__).joinpath("schema.sql").read_text()
"""Read with the code, since later the file may be another release's, or closed to a process that has changed user."""


class Sql:
    """A connection. Lists go in and come out as JSON, since `sqlite3` would wait for the GIL after every row."""

    def __init__(self, path: Path, mode: str) -> None:
        uri = f"{path.absolute().as_uri()}?mode={mode}"
        self._connection = sqlite3.connect(uri, LOCK_SECONDS, isolation_level=None, check_same_thread=False, uri=True)
        self.close, self.rollback = self._connection.close, self._connection.rollback

    def run(self, statement: str, *values: object) -> sqlite3.Cursor:
        return self._connection.execute(statement, [json.dumps(v) if isinstance(v, list) else v for v in values])

    def value(self, query: str, *values: object) -> Any:
        [[value]] = self.run(query, *values).fetchall()
        return value

    def rows(self, columns: str, rest: str, *values: object) -> list[list[Any]]:
        """Those of `SELECT columns FROM rest`, in no particular order."""
        query = f"SELECT json_group_array(json_array({columns})) FROM (SELECT {columns} FROM {rest})"
        return list(json.loads(self.value(query, *values)))


class Database:
    """Any thread may read. One thread at a time may write."""

    def __init__(self, path: Path) -> None:
        self._path, self._log = path, Path(f"{path}-wal")
        self._identity = _identity(path)
        self._writer: Sql | None = None
        self._readers = deque([self._open_reader()])

    @property
    def is_current(self) -> bool:
        """False once it has been deleted, even if another has taken its name."""
        try:
            return _identity(self._path) == self._identity
        except FileNotFoundError:
            return False

    @contextmanager
    def reading(self) -> Iterator[Sql]:
        try:
            sql = self._readers.pop()
        except IndexError:
            sql = self._open_reader()
        yield sql
        self._readers.append(sql)

    @contextmanager
    def writing(self, deadline: float) -> Iterator[Sql]:
        """A transaction. It raises if another process holds the lock until `deadline`."""
        sql = self._writer = self._writer or self._open_writer()
        self._bound_log(sql)
        sql.run(f"PRAGMA busy_timeout = {max(0, round((deadline - time.monotonic()) * 1000))}")
        sql.run("BEGIN IMMEDIATE")
        try:
            yield sql
            sql.run("COMMIT")
        except BaseException:
            sql.rollback()
            with suppress(sqlite3.Error):  # on a full file system, the next transaction can then reuse the log's room
                sql.run("PRAGMA wal_checkpoint").fetchall()
            raise

    def close(self) -> None:
        """From the thread that writes.

        The writer goes first. As the last to leave it would lock readers out, and delete the log, without which
        a read-only mount cannot be opened.
        """
        if self._writer:
            self._writer.close()
            self._writer = None
        with suppress(IndexError):
            while True:  # a connection that is only dropped stays open until the collector finds it
                self._readers.pop().close()

    def _open_reader(self) -> Sql:
        sql = Sql(self._path, "ro")
        sql.value("SELECT count(*) FROM pool")
        return sql

    def _open_writer(self) -> Sql:
        sql = Sql(self._path, "rw")
        sql.run("PRAGMA synchronous = NORMAL")  # a power cut may lose the last pages, but leaves the index sound
        sql.run("PRAGMA temp_store = MEMORY")
        sql.value(f"PRAGMA journal_size_limit = {16 * MIB}")
        return sql

    def _bound_log(self, sql: Sql) -> None:
        """The log cannot start over while a reader is frozen in the middle of a query."""
        if self._log.stat().st_size > _MAX_LOG_BYTES:
            sql.run("PRAGMA busy_timeout = 100")
            [[is_busy, _, _]] = sql.run("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
            if is_busy:
                raise OSError(errno.EBUSY, "a process is stuck in reading the index")


def create(path: Path, access: Access) -> None:
    """Unless it exists. It is built under another name, so that nobody opens half of it."""
    draft = path.with_suffix(".new")
    with _locked(path.parent):
        if path.exists():
            return
        for name in (draft, path):
            for suffix in ("", "-wal", "-shm"):
                Path(f"{name}{suffix}").unlink(missing_ok=True)
        os.close(access.open(draft))  # SQLite gives its other files the mode of this one
        with closing(sqlite3.connect(draft)) as connection:
            connection.executescript(
                f"PRAGMA journal_mode = OFF; BEGIN; {_SCHEMA} COMMIT; PRAGMA journal_mode = WAL;",
            )
        draft.rename(path)


def is_damage(error: Exception) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def try_lock(file: int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor, deadline = os.open(folder, os.O_RDONLY), time.monotonic() + LOCK_SECONDS
    try:
        while not try_lock(descriptor):
            if time.monotonic() > deadline:
                raise OSError(errno.EBUSY, "a process is stuck in making the index")
            time.sleep(0.002)
        yield
    finally:
        os.close(descriptor)


def _identity(path: Path) -> tuple[int, int]:
    status = path.lstat()
    if not stat.S_ISREG(status.st_mode):
        raise PermissionError(0, f"{path} is not a plain file")
    return status.st_dev, status.st_ino
