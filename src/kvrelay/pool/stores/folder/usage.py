"""How full a folder is, for a process that does not use it."""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from kvrelay.pool.stores.folder.access import Private
from kvrelay.pool.stores.folder.database import Database
from kvrelay.pool.stores.folder.index import stored_limit
from kvrelay.pool.stores.folder.session import INDEX
from kvrelay.pool.stores.folder.store import LAYOUT, default_limit

_USED_BYTES = "SELECT (SELECT total(size) FROM files) - (SELECT total(size) FROM holes)"
"""Adding up the pages would read a row for each."""


class Usage(NamedTuple):
    used_bytes: int
    max_bytes: int


def read_usage(path: Path, *, shared: bool, is_lower: bool) -> Usage | None:
    """None if the folder has no index that can be read and trusted."""
    root = path / LAYOUT
    try:
        if not shared:
            Private(path, root, ()).check()
        with closing(Database(root / INDEX)) as database, database.reading() as sql:
            return Usage(int(sql.value(_USED_BYTES)), stored_limit(sql) or default_limit(root, is_lower))
    except (OSError, sqlite3.Error):
        return None
