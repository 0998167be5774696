"""Deleting pages so that their bytes are gone, and so that a save which was under way does not bring them back."""

from collections.abc import Iterable, Sequence

import numpy as np

from kvrelay.pool.stores.folder.database import Sql
from kvrelay.pool.stores.folder.files import Extent, Files
from kvrelay.pool.stores.folder.pages import NewPage
from kvrelay.system.sizes import MIB

_ZEROS = np.zeros(MIB, np.uint8)
"""Made once. One for each call would stay in the heap of every thread that has erased."""
_REMEMBERED_NS = 7 * 86_400 * 10**9
"""Longer than any request lasts."""


class Deletions:
    """When each tenant was last deleted. Lasts for one transaction."""

    def __init__(self, sql: Sql, now: int) -> None:
        self._sql, self._now = sql, now

    def add(self, tenant: str) -> None:
        self._sql.run("DELETE FROM deletions WHERE deleted_at < ?", self._now - _REMEMBERED_NS)
        self._sql.run("REPLACE INTO deletions VALUES (?, ?)", tenant, self._now)

    def covering(self, pages: Sequence[NewPage]) -> set[str]:
        """The keys of those whose request began before its tenant was deleted."""
        if not (tenants := list({page.tenant for page in pages if page.tenant})):
            return set()
        rest = "deletions WHERE tenant IN (SELECT value FROM json_each(?)) AND deleted_at <= ?"
        rows = self._sql.rows("tenant, deleted_at", rest, tenants, self._now)
        deleted_at = dict(map(tuple, rows))
        return {page.key for page in pages if page.tenant in deleted_at and page.used_at <= deleted_at[page.tenant]}


def erase(files: Files, extents: Iterable[Extent]) -> None:
    pieces = [
        Extent(file, at, min(_ZEROS.size, start + size - at))
        for file, start, size in extents
        for at in range(start, start + size, _ZEROS.size)
    ]
    if pieces:
        files.write(pieces, [_ZEROS.ctypes.data] * len(pieces))
