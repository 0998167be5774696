"""A folder's pins. Several may hold one page, which is pinned until the last of them ends.

A pin takes the place of a page's retention, which waits meanwhile in a row of `pins` that is named by its priority.
"""

from collections.abc import Sequence

from kvrelay.core.retention import MAX_PRIORITY
from kvrelay.pool.pins import check_quota
from kvrelay.pool.stores.folder.database import Sql
from kvrelay.pool.stores.folder.pages import IS_LISTED, Pages

_PINNED = MAX_PRIORITY + 1
_RETENTION = "kept:"
_IS_PIN = f"name NOT LIKE '{_RETENTION}%'"


class Pins:
    """Lasts for one transaction."""

    def __init__(self, sql: Sql, now: int) -> None:
        self._sql, self._now = sql, now

    def pin(self, name: str, keys: Sequence[str], seconds: float, max_bytes: int) -> set[str]:
        """In place of an earlier pin of that name. Gives those of `keys` that are stored."""
        if stored := list(Pages(self._sql).find(keys)):
            before, until = self._remove(name), self._now + round(seconds * 1e9)
            self._set_aside("priority", "kept_until", f"priority < {_PINNED}", stored)
            self._sql.run("INSERT INTO pins SELECT ?, value, ? FROM json_each(?)", name, until, stored)
            self._apply(before + stored)
            size = self._sql.value(f"SELECT total(size) FROM pages WHERE key IN (SELECT key FROM pins WHERE {_IS_PIN})")
            check_quota(int(size), max_bytes, self._sql.value(f"SELECT count(*) FROM pins WHERE {_IS_PIN}"))
        return set(stored)

    def release(self, name: str, keys: Sequence[str]) -> int:
        """Those of `keys` that nothing else keeps become the oldest pages, with the tail before the head."""
        self._apply(before := self._remove(name))
        is_free = "pages.key = asked.value AND priority IS NULL"
        self._sql.run(f"UPDATE pages SET used_at = -asked.key FROM json_each(?) asked WHERE {is_free}", list(keys))
        return len(before)

    def keep(self, keys: Sequence[str], priority: float, until: int) -> None:
        """Those of `keys` that are pinned get this retention when their pins end."""
        self._set_aside("?", "?", f"priority = {_PINNED}", float(priority), until, list(keys))

    def expire(self) -> None:
        ended = self._sql.rows("key", f"pages WHERE priority = {_PINNED} AND kept_until <= ?", self._now)
        if ended:
            self._drop_ended()
            self._apply([key for [key] in ended])

    def _set_aside(self, priority: str, until: str, condition: str, *values: object) -> None:
        rows = f"SELECT '{_RETENTION}' || {priority}, key, {until} FROM pages WHERE {condition} AND {IS_LISTED}"
        longer = "ON CONFLICT (name, key) DO UPDATE SET until = max(until, excluded.until)"
        self._sql.run(f"INSERT INTO pins {rows} {longer}", *values)

    def _drop_ended(self) -> None:
        self._sql.run("DELETE FROM pins WHERE until <= ?", self._now)

    def _remove(self, name: str) -> list[str]:
        self._drop_ended()
        keys = [key for [key] in self._sql.rows("key", "pins WHERE name = ?", name)]
        self._sql.run("DELETE FROM pins WHERE name = ?", name)
        return keys

    def _apply(self, keys: list[str]) -> None:
        update, rows = "UPDATE pages SET (priority, kept_until) =", "FROM pins WHERE pins.key = pages.key"
        pinned = f"SELECT iif(count(*), {_PINNED}, NULL), max(until) {rows} AND {_IS_PIN}"
        self._sql.run(f"{update} ({pinned}) WHERE {IS_LISTED}", keys)
        retained = f"SELECT max(CAST(substr(name, {len(_RETENTION) + 1}) AS REAL)), max(until) {rows}"
        self._sql.run(f"{update} ({retained}) WHERE priority IS NULL AND {IS_LISTED}", keys)
        unpinned = f"SELECT key FROM pages WHERE priority < {_PINNED} AND {IS_LISTED}"
        self._sql.run(f"DELETE FROM pins WHERE key IN ({unpinned})", keys)
