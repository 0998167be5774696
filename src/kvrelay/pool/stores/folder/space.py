"""The allocator: which bytes of a folder's files are free, and which are claimed by a write that is under way."""

import errno
import json
from collections.abc import Iterable

from kvrelay.pool.stores.folder.database import Sql
from kvrelay.pool.stores.folder.files import Extent, Files
from kvrelay.system.sizes import MIB

_FIRST_FILE_BYTES = 16 * MIB
_LARGE_FILE_BYTES = 256 * MIB
_FILES_OF_A_LARGE_POOL = 256


class Space:
    """Lasts for one transaction."""

    def __init__(self, sql: Sql, files: Files) -> None:
        self._sql, self._files = sql, files

    def total_bytes(self) -> int:
        return int(self._sql.value("SELECT coalesce(sum(size), 0) FROM files"))

    def take(self, count: int, size: int) -> list[Extent]:
        """Up to `count` slots, from the smallest holes that fit."""
        slots: list[Extent] = []
        holes = self._sql.rows("size, file, start", "holes WHERE size >= ? ORDER BY size LIMIT ?", size, count)
        for hole_bytes, file, start in sorted(holes):
            if not (taken := min(count - len(slots), hole_bytes // size) * size):
                break
            slots += [Extent(file, offset, size) for offset in range(start, start + taken, size)]
            self._sql.run("DELETE FROM holes WHERE file = ? AND start = ?", file, start)
            if taken < hole_bytes:
                self._sql.run("INSERT INTO holes VALUES (?, ?, ?)", file, start + taken, hole_bytes - taken)
        return slots

    def free(self, extents: Iterable[Extent]) -> None:
        """Each joins the holes beside it, so that small pages can make room for a large one."""
        for file, start, size in _joined(extents):
            before = "holes WHERE file = ? AND start < ? ORDER BY start DESC LIMIT 1"
            for first, length in self._sql.rows("start, size", before, file, start):
                if first + length == start:
                    start, size = first, size + length
            for [length] in self._sql.rows("size", "holes WHERE file = ? AND start = ?", file, start + size):
                self._sql.run("DELETE FROM holes WHERE file = ? AND start = ?", file, start + size)
                size += length
            self._sql.run("REPLACE INTO holes SELECT id, ?, ? FROM files WHERE id = ?", start, size, file)

    def grow(self, max_bytes: int, slot: int) -> bool:
        """Add a file, if the limit and the file system have room. Files double, so a small pool takes little."""
        total, largest = self.total_bytes(), max(_LARGE_FILE_BYTES, max_bytes // _FILES_OF_A_LARGE_POOL)
        if max_bytes - total < slot:
            return False
        self._remove_strays()
        wanted = max(slot, min(max(total, _FIRST_FILE_BYTES), largest))
        if not (size := min(wanted, max_bytes - total, self._files.free_bytes()) // slot * slot):
            return False
        try:
            file = self._files.create(size)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                return False
            raise
        self._sql.run("INSERT INTO files VALUES (?, ?)", file, size)
        self.free([Extent(file, 0, size)])
        return True

    def drop_empty_files(self) -> None:
        """For when no hole is large enough. The files that replace them are cut to the slots that are now wanted."""
        for [file] in self._sql.rows("id", "files JOIN holes ON file = id AND start = 0 AND holes.size = files.size"):
            self._forget(file)
            self._files.remove(file)

    def forget_lost_files(self) -> None:
        for file in self._indexed() - self._files.listed():
            self._sql.run("DELETE FROM pages WHERE file = ?", file)
            self._forget(file)

    def claim(self, member: str, slots: list[Extent]) -> int:
        return self._sql.run("INSERT INTO claims (member, slots) VALUES (?, ?)", member, slots).lastrowid or 0

    def end_claim(self, claim: int) -> bool:
        """Gives whether it still stood. Its slots are now the caller's, to fill or to free."""
        return bool(self._sql.run("DELETE FROM claims WHERE id = ?", claim).rowcount)

    def has_claims_of_others(self, member: str) -> bool:
        return bool(self._sql.value("SELECT count(*) FROM claims WHERE member != ?", member))

    def free_claims_except(self, members: list[str]) -> None:
        """A frozen writer keeps its slots, since it would write over whoever had them next."""
        for claim, slots in self._sql.rows(
            "id, slots", "claims WHERE member NOT IN (SELECT value FROM json_each(?))", members
        ):
            self.end_claim(claim)
            self.free(map(Extent._make, json.loads(slots)))

    def _indexed(self) -> set[int]:
        return {file for [file] in self._sql.rows("id", "files")}

    def _remove_strays(self) -> None:
        """Left by a writer that was killed while it added a file, or by an index that was deleted."""
        for file in self._files.listed() - self._indexed():
            self._files.remove(file)

    def _forget(self, file: int) -> None:
        self._sql.run("DELETE FROM holes WHERE file = ?", file)
        self._sql.run("DELETE FROM files WHERE id = ?", file)


def _joined(extents: Iterable[Extent]) -> list[Extent]:
    runs: list[Extent] = []
    for extent in sorted(extents):
        if runs and (runs[-1].file, runs[-1].start + runs[-1].size) == (extent.file, extent.start):
            runs[-1] = runs[-1]._replace(size=runs[-1].size + extent.size)
        else:
            runs.append(extent)
    return runs
