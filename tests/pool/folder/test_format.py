"""The stored format, pinned. A change that fails here needs a new version and a migration."""

import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

from kvrelay.connector import tenant_of
from kvrelay.core.eviction import Priority
from kvrelay.core.request import CachedTokens
from kvrelay.pool.stores.base import Write
from kvrelay.system.sizes import GIB
from tests.support.engines import BLOCK
from tests.support.folders import SIZE, check_accounts, content, held, make_version_1, names, query, write
from tests.support.models import random_prompt, reference_tokens
from tests.support.pages import stored_pages

GOLDEN = Path(__file__).with_name("version_2.sql")
"""An index as it was written. It has the pages `old`, `young` and `kept`, a hole, and a dead writer's claim."""


@pytest.fixture
def golden(tmp_path):
    (root := tmp_path / "kvrelay-v2").mkdir(mode=0o700)
    (root / "data").mkdir(mode=0o700)
    slots = [content(key, 1000).ljust(1024, b"\0") for key in ("kept", "old", "young")]
    (root / "data/1700000000000000000").write_bytes(b"".join(slots) + bytes(2048))
    with closing(sqlite3.connect(root / "index.db")) as index:
        index.executescript(GOLDEN.read_text())
    return tmp_path


def test_a_version_2_folder_opens_with_its_pages_order_priorities_and_limit(golden, open_store):
    store, keys = open_store(None, golden), ["kept", "old", "young"]
    assert (held(store, keys, 1000), store.max_bytes) == (keys, 5120)
    assert write(store, names("new", 3), 1000) == [Write.DONE] * 3
    assert held(store, keys, 1000) == ["kept", "young"]
    check_accounts(golden)


def test_a_new_folder_is_written_in_that_format(golden, open_store, in_memory):
    began = time.time_ns()
    write(open_store(5120), ["page"], 1000, priority=Priority(80), tenant=tenant_of("t1"))

    for statement in ("SELECT type, name, sql FROM sqlite_master", "PRAGMA user_version", "PRAGMA journal_mode"):
        assert sorted(query(in_memory, statement), key=str) == sorted(query(golden, statement), key=str)
    [(key, file, start, size, saved_at, used_at, *rest)] = query(in_memory, "SELECT * FROM pages")
    assert (key, start, size, rest) == ("page", 0, 1000, ["d1126a4eea0c0a90edc2f80eaf2ecb90", 80, 2**63 - 1])
    assert began - 10**9 < used_at <= saved_at <= time.time_ns()
    assert query(in_memory, "SELECT * FROM holes") == [(file, 1024, 4096)]
    assert (in_memory / f"kvrelay-v2/data/{file}").read_bytes() == content("page", 1000).ljust(5120, b"\0")


def test_a_full_version_1_folder_opens_whole_with_its_order_and_limit(open_store, in_memory, caplog):
    small, large = names("small", 40), names("large", 5)
    make_version_1(in_memory, dict.fromkeys(small, 1000) | dict.fromkeys(large, 3000), limit=55_000)
    store = open_store()

    assert (held(store, small, 1000), held(store, large, 3000), store.max_bytes) == (small, large, 55_000)
    assert [entry.name for entry in in_memory.iterdir()] == ["kvrelay-v2"] and "WARNING" not in caplog.text
    write(store, names("new", 2), 1000)
    assert held(store, small, 1000) == small[2:]


def test_what_an_old_server_saves_later_is_moved_at_the_next_start(open_store, in_memory):
    write(open_store(GIB), ["new", "both"])
    make_version_1(in_memory, {"old": SIZE, "both": SIZE}, limit=5000)
    store = open_store()
    assert (held(store, ["new", "both", "old"]), store.max_bytes) == (["new", "both", "old"], GIB)


def test_a_server_hits_the_pages_of_a_version_1_folder(llama, start_engine, tmp_path):
    prompt = random_prompt(5 * BLOCK + 1)
    start_engine(llama, pool=tmp_path / "new").generate(prompt, max_tokens=1)
    make_version_1(tmp_path / "old", {})
    for key, page in stored_pages(tmp_path / "new").items():
        (tmp_path / "old/kvrelay-v1/pages" / key).write_bytes(page.read_bytes())

    answer = start_engine(llama, pool=tmp_path / "old").generate(prompt)

    assert (answer.tokens, answer.cached) == (reference_tokens(llama, prompt), CachedTokens(pool=5 * BLOCK))
