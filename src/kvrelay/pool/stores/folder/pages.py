"""The table of a folder's pages: where each is, and which goes next. Times are Unix times in nanoseconds."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from kvrelay.core.retention import MAX_PRIORITY
from kvrelay.pool.stores.folder.database import Sql
from kvrelay.pool.stores.folder.files import Extent, slot_bytes

_BATCH = 4096
"""The most pages whose priority ends in one transaction, so that none holds the lock for long."""
IS_LISTED = "key IN (SELECT value FROM json_each(?))"
_END_PRIORITY = "UPDATE pages SET priority = NULL, kept_until = NULL WHERE rowid IN"


class NewPage(NamedTuple):
    key: str
    address: int
    used_at: int
    tenant: str | None = None


class Victim(NamedTuple):
    used_at: int
    key: str
    slot: Extent


class Pages:
    def __init__(self, sql: Sql) -> None:
        self._sql = sql

    def has(self, keys: Sequence[str]) -> list[bool]:
        query = "SELECT json_group_array(asked.key) FROM json_each(?) asked CROSS JOIN pages ON pages.key = asked.value"
        found = set(json.loads(self._sql.value(query, list(keys))))
        return [index in found for index in range(len(keys))]

    def find(self, keys: Sequence[str]) -> dict[str, Extent]:
        rows = self._sql.rows("key, file, start, size", f"pages WHERE {IS_LISTED}", list(keys))
        return {key: Extent(file, start, size) for key, file, start, size in rows}

    def starts(self, keys: Sequence[str], size: int) -> list[list[int]]:
        """Three columns, for those that have this size: the place in `keys`, the file and the start."""
        columns = ", ".join(f"json_group_array({column})" for column in ("asked.key", "file", "start"))
        joined = "json_each(?) asked CROSS JOIN pages ON pages.key = asked.value"
        [row] = self._sql.run(f"SELECT {columns} FROM {joined} WHERE size = ?", list(keys), size).fetchall()
        return [json.loads(column) for column in row]

    def add(self, pages: dict[NewPage, Extent], now: int) -> None:
        rows = [(page.key, *place, now, page.used_at, page.tenant) for page, place in pages.items()]
        values = ", ".join(f"json_extract(value, '$[{column}]')" for column in range(7))
        columns = "key, file, start, size, saved_at, used_at, tenant"
        self._sql.run(f"INSERT INTO pages ({columns}) SELECT {values} FROM json_each(?)", rows)

    def touch(self, keys: Sequence[str], now: int) -> None:
        """Earlier keys are heads, and are made younger than the tails behind them."""
        statement = "UPDATE pages SET used_at = ? - asked.key FROM json_each(?) asked WHERE pages.key = asked.value"
        self._sql.run(statement, now, list(keys))

    def remove(self, keys: Sequence[str]) -> list[Extent]:
        """Gives their slots."""
        places = self.find(keys).values()
        self._sql.run(f"DELETE FROM pages WHERE {IS_LISTED}", list(keys))
        return [place._replace(size=slot_bytes(place.size)) for place in places]

    def oldest(self, count: int) -> list[Victim]:
        """Of those that are not kept."""
        rest = "pages WHERE priority IS NULL ORDER BY used_at LIMIT ?"
        rows = self._sql.rows("used_at, key, file, start, size", rest, count)
        return sorted(Victim(at, key, Extent(file, start, slot_bytes(size))) for at, key, file, start, size in rows)

    def keep(self, keys: Sequence[str], priority: float, until: int) -> None:
        """One request cannot take away what another asked for, nor make a pin last longer."""
        changes = "priority = max(coalesce(priority, 0), ?), kept_until = max(coalesce(kept_until, 0), ?)"
        unpinned = f"coalesce(priority, 0) <= {MAX_PRIORITY}"
        self._sql.run(f"UPDATE pages SET {changes} WHERE {unpinned} AND {IS_LISTED}", priority, until, list(keys))

    def expire(self, now: int) -> None:
        self._sql.run(f"{_END_PRIORITY} (SELECT rowid FROM pages WHERE kept_until <= ? LIMIT ?)", now, _BATCH)

    def limit_kept(self, max_bytes: int) -> None:
        """Pages lose their priority from the lowest on, and then from the least recently used."""
        excess = self._sql.value("SELECT kept_bytes FROM pool") - max_bytes
        if excess > 0:
            order = "ORDER BY priority, used_at"
            first = f"SELECT rowid AS id, size, priority, used_at FROM pages WHERE priority <= ? {order} LIMIT ?"
            summed = f"SELECT id, sum(size) OVER ({order}, id) - size AS ahead FROM ({first})"
            self._sql.run(f"{_END_PRIORITY} (SELECT id FROM ({summed}) WHERE ahead < ?)", MAX_PRIORITY, _BATCH, excess)
