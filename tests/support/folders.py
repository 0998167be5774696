"""Drives a folder store with no engine. A page's bytes follow from its key, so any read can be checked."""

import ctypes
import json
import os
import sqlite3
from contextlib import closing
from hashlib import shake_128
from itertools import pairwise
from pathlib import Path

from kvrelay.pool.stores.base import PageWrite, Read

SIZE = 1024


def query(folder, statement, *values):
    index = Path(folder, "kvrelay-v2/index.db")
    if not index.exists():
        return []
    with closing(sqlite3.connect(index, timeout=30, isolation_level=None)) as connection:
        return connection.execute(statement, values).fetchall()


def content(key, size=SIZE):
    return shake_128(key.encode()).digest(size)


def write(store, keys, size=SIZE, **fields):
    """As the blocks of one prompt."""
    buffers = {key: ctypes.create_string_buffer(content(key, size), size) for key in keys}
    pages = [PageWrite(key, "", ctypes.addressof(buffers[key]), block=i, **fields) for i, key in enumerate(keys)]
    return store.write(pages, size)


def held(store, keys, size=SIZE):
    """Those that can be read. It does not count as a use."""
    buffers = {key: ctypes.create_string_buffer(size) for key in keys}
    results = store.read(list(buffers), [ctypes.addressof(buffer) for buffer in buffers.values()], size)
    found = [key for key, result in zip(buffers, results, strict=True) if result is Read.DONE]
    assert [key for key in found if buffers[key].raw != content(key, size)] == []
    return found


def names(prefix, count):
    return [f"{prefix}-{number}" for number in range(count)]


def make_version_1(folder, sizes, limit=None):
    """As release 7de3558 left it, with a killed writer's file. `sizes` is by key, from the least recently used on."""
    root = folder / "kvrelay-v1"
    for each in (root, root / "pages", root / "incoming"):
        each.mkdir(mode=0o700, parents=True)
    for age, (key, size) in enumerate(sizes.items()):
        (root / "pages" / key).write_bytes(content(key, size))
        os.utime(root / "pages" / key, (1000 + age,) * 2)
    (root / "incoming/0123").write_bytes(bytes(SIZE))
    (root / "size").write_text(f"{sum(sizes.values()):020}")
    if limit:
        (root / "limit").write_text(str(limit))


def data_bytes(folder):
    return sum(file.stat().st_size for file in folder.glob("kvrelay-v2/data/*"))


def check_accounts(folder):
    """Every byte of every file belongs to exactly one page, hole or claim, and no two holes touch."""
    pages = query(folder, "SELECT file, start, (size + 255) / 256 * 256 FROM pages")
    holes = query(folder, "SELECT file, start, size FROM holes ORDER BY file, start")
    claimed = [tuple(slot) for [slots] in query(folder, "SELECT slots FROM claims") for slot in json.loads(slots)]
    ends = {}
    for file, start, size in sorted(pages + holes + claimed):
        assert ends.get(file, 0) == start
        ends[file] = start + size
    assert ends == dict(query(folder, "SELECT id, size FROM files"))
    assert all((a[0], a[1] + a[2]) != b[:2] for a, b in pairwise(holes))
    kept = query(folder, "SELECT coalesce(sum(size), 0) FROM pages WHERE priority IS NOT NULL")
    assert query(folder, "SELECT kept_bytes FROM pool") == kept
