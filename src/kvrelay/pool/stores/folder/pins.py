"""A folder's pins. Several may hold one page, which is pinned until the last of them ends."""

from collections.abc import Sequence

from kvrelay.core.retention import MAX_PRIORITY
from kvrelay.pool.pins import check_quota
from kvrelay.pool.stores.folder.database import Sql
from kvrelay.pool.stores.folder.pages import IS_LISTED, Pages

_PINNED = MAX_PRIORITY + 1


class Pins:
    """Lasts for one transaction."""

    def __init__(self, sql: Sql, now: int) -> None:
        self._sql, self._now = sql, now
        sql.run("DELETE FROM pins WHERE until <= ?", now)

    def pin(self, name: str, keys: Sequence[str], seconds: float, max_bytes: int) -> set[str]:
        """In place of an earlier pin of that name. Gives those of `keys` that are stored."""
        if stored := list(Pages(self._sql).find(keys)):
            before, until = self._remove(name), self._now + round(seconds * 1e9)
            self._sql.run("INSERT INTO pins SELECT ?, value, ? FROM json_each(?)", name, until, stored)
            self._apply(before + stored)
            size = self._sql.value("SELECT total(size) FROM pages WHERE key IN (SELECT key FROM pins)")
            check_quota(int(size), max_bytes, self._sql.value("SELECT count(*) FROM pins"))
        return set(stored)

    def release(self, name: str, keys: Sequence[str]) -> int:
        """Those of `keys` that nothing else keeps become the oldest pages, with the tail before the head."""
        self._apply(before := self._remove(name))
        is_free = "pages.key = asked.value AND priority IS NULL"
        self._sql.run(f"UPDATE pages SET used_at = -asked.key FROM json_each(?) asked WHERE {is_free}", list(keys))
        return len(before)

    def _remove(self, name: str) -> list[str]:
        keys = [key for [key] in self._sql.rows("key", "pins WHERE name = ?", name)]
        self._sql.run("DELETE FROM pins WHERE name = ?", name)
        return keys

    def _apply(self, keys: list[str]) -> None:
        last = f"SELECT iif(count(*), {_PINNED}, NULL), max(until) FROM pins WHERE pins.key = pages.key"
        self._sql.run(f"UPDATE pages SET (priority, kept_until) = ({last}) WHERE {IS_LISTED}", keys)
