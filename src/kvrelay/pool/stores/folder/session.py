"""One process's use of one index, from opening it until it is deleted."""

import sqlite3
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future, wait
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from kvrelay.pool.stores.folder.access import Access
from kvrelay.pool.stores.folder.database import LOCK_SECONDS, Database
from kvrelay.pool.stores.folder.files import Files
from kvrelay.pool.stores.folder.index import Claim, Index
from kvrelay.pool.stores.folder.members import Members

T = TypeVar("T")
Change = Callable[[Index], object]

INDEX, DATA, MEMBERS = "index.db", "data", "members"
_MAX_NOTES = 1024
_NOTES_PER_TRANSACTION = 16


class Session:
    """All transactions run on `writer`, one thread that keeps its priority while it holds the index's lock."""

    def __init__(self, root: Path, access: Access, writer: Executor, default_max_bytes: int) -> None:
        self.database, self.files = Database(root / INDEX), Files(root / DATA, access)
        self._members, self._writer = Members(root / MEMBERS, access), writer
        self._default_max_bytes = default_max_bytes
        self._notes: deque[Change] = deque(maxlen=_MAX_NOTES)
        self._abandoned: deque[Claim] = deque()
        """Bounded by the slots that there are."""
        self._flush: Future[None] | None = None

    def change(self, change: Callable[[Index], T]) -> T:
        """After all that was noted so far. Raises if the lock cannot be had in time."""
        return self._writer.submit(self._change, change, time.monotonic() + LOCK_SECONDS).result()

    def note(self, change: Change, wait_seconds: float = 0) -> None:
        """A change that is made when the lock can be had, so that a frozen writer holds up no lookup."""
        self._notes.append(change)
        flush = self._flush
        if flush is None or flush.running() or flush.done():
            flush = self._flush = self._writer.submit(self._catch_up, time.monotonic() + LOCK_SECONDS)
        if wait_seconds:
            wait([flush], wait_seconds)

    def abandon(self, claim: Claim) -> None:
        """Unlike a note this is never dropped, or its slots would be lost for as long as we live."""
        self._abandoned.append(claim)

    def list_files(self) -> list[int]:
        with self.database.reading() as sql:
            return [file for [file] in sql.rows("id", "files")]

    def close(self, *, in_use: bool) -> Future[None]:
        self.files.close()
        return self._writer.submit(self._close, in_use)

    def _change(self, change: Callable[[Index], T], deadline: float) -> T:
        self._catch_up(deadline)
        return self._transact([change], deadline)

    def _catch_up(self, deadline: float) -> None:
        while self._abandoned:
            self._transact([lambda index: index.abandon(self._abandoned[0])], deadline)
            self._abandoned.popleft()
        for _ in range(0, len(self._notes), _NOTES_PER_TRANSACTION):
            notes = [self._notes.popleft() for _ in range(min(len(self._notes), _NOTES_PER_TRANSACTION))]
            try:
                self._transact(notes, deadline)
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                    self._notes.extendleft(reversed(notes))
                raise

    def _transact(self, changes: list[Callable[[Index], T]], deadline: float) -> T:
        """Gives the last one's result."""
        if not self.database.is_current:
            raise FileNotFoundError(0, "the index was deleted")
        with self.database.writing(deadline) as sql:
            index = Index(sql, self.files, self._members, self._default_max_bytes)
            return [change(index) for change in changes][-1]

    def _close(self, in_use: bool) -> None:
        with suppress(OSError, sqlite3.Error):
            self._catch_up(time.monotonic())
        self.database.close()
        if not in_use:  # or others would be given slots that a stuck call may yet write to
            self._members.leave()
