"""Engines on a folder pool."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from kvrelay.connector import tenant_of
from kvrelay.core.request import CachedTokens
from kvrelay.errors import ConfigError
from kvrelay.pool.stores.folder import FolderStore, session
from kvrelay.pool.stores.folder.files import slot_bytes
from tests.support.engines import BLOCK
from tests.support.folders import data_bytes, query
from tests.support.models import random_prompt, reference_tokens
from tests.support.pages import stored_page, stored_pages
from tests.support.waiting import eventually

PROMPT = random_prompt(10 * BLOCK + 1)
PAGE_BYTES = 2 * 2 * 2 * BLOCK * 16 * 4 + 2 * 8


def pages(path):
    return list(stored_pages(path).values())


def limited(path, num_pages, **more):
    size = num_pages * slot_bytes(PAGE_BYTES)
    return {"kv_connector_config": {"folder_store": {"path": path, "max_size": size, **more}}}


def file_of(engine, path, block):
    return stored_page(path, engine, PROMPT, block)


DAMAGE = {
    "gone": lambda page, other: page.unlink(),
    "short": lambda page, other: query(page.folder, "UPDATE pages SET size = size - 1 WHERE key = ?", page.name),
    "altered": lambda page, other: page.write_bytes(b"\1" + page.read_bytes()[1:-1] + b"\1"),
    "zeroed": lambda page, other: page.write_bytes(bytes(PAGE_BYTES)),
    "another page": lambda page, other: page.write_bytes(other.read_bytes()),
}


@pytest.mark.parametrize("block", [0, 5, 9])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_page_damaged_after_the_lookup_ends_the_hit_and_is_stored_again(damage, block, llama, start_engine, tmp_path):
    a, b, c = (start_engine(llama, **limited(tmp_path, 100, transfer_batch_size=3)) for _ in range(3))
    a.generate(PROMPT, max_tokens=1)
    file, other, locate = file_of(a, tmp_path, block), file_of(a, tmp_path, 2), b.worker._connection.store.locate

    def damage_then_locate(keys):
        if file.name in keys:
            DAMAGE[damage](file, other)
        return locate(keys)

    b.worker._connection.store.locate = damage_then_locate
    answer = b.generate(PROMPT)

    assert (answer.tokens, answer.cached) == (reference_tokens(llama, PROMPT), CachedTokens(pool=block * BLOCK))
    assert b.metric("pool_pages_rejected_total") == (damage != "gone")
    again = c.generate(PROMPT)
    assert (again.tokens, again.cached) == (answer.tokens, CachedTokens(pool=10 * BLOCK))


def test_a_hole_is_counted_and_a_local_hit_fills_it(llama, start_engine, tmp_path):
    a, b = start_engine(llama, pool=tmp_path), start_engine(llama, pool=tmp_path, role="consumer")
    a.generate(PROMPT, max_tokens=1)
    file_of(a, tmp_path, 3).unlink()
    assert b.generate(PROMPT).cached == CachedTokens(pool=3 * BLOCK)
    assert (b.metric("pool_holes_total"), b.metric("pool_pages_saved_total"), len(pages(tmp_path))) == (1, 0, 9)

    assert a.generate(PROMPT, max_tokens=1).cached == CachedTokens(device=10 * BLOCK)
    assert (a.metric("pool_pages_saved_total"), len(pages(tmp_path))) == (11, 10)


def test_ten_times_the_capacity_passes_through_and_heads_outlive_tails(llama, start_engine, tmp_path):
    a, b = (start_engine(llama, cache={"max_tokens": 256}, **limited(tmp_path, 25)) for _ in range(2))
    prompts = [random_prompt(len(PROMPT), seed) for seed in range(25)]
    for prompt in prompts:
        a.generate(prompt, max_tokens=1)
        assert b.generate(prompt, max_tokens=1).cached == CachedTokens(pool=10 * BLOCK)
        assert data_bytes(tmp_path) <= 25 * slot_bytes(PAGE_BYTES)

    reader = start_engine(llama, pool=tmp_path, role="consumer")
    hits = [reader.generate(prompt).cached.pool // BLOCK for prompt in prompts[-4:]]
    assert sum(hits) == len(pages(tmp_path)), "no stored page may be stranded behind an evicted head"
    assert any(0 < blocks < 10 for blocks in hits)


@pytest.mark.slow
def test_a_frozen_holder_of_the_lock_costs_only_saves(llama, start_engine, tmp_path, monkeypatch):
    monkeypatch.setattr(session, "LOCK_SECONDS", 0.01)
    start_engine(llama, pool=tmp_path).generate(PROMPT[:50])
    with closing(sqlite3.connect(tmp_path / "kvrelay-v2/index.db", timeout=30)) as frozen:
        frozen.execute("BEGIN EXCLUSIVE")
        frozen.execute("DELETE FROM pages")
        late = start_engine(llama, pool=tmp_path)
        answer = late.generate(PROMPT)
        assert (answer.tokens, answer.cached) == (reference_tokens(llama, PROMPT), CachedTokens(pool=48))
        assert (late.metric("pool_save_failures_total"), late.metric("quarantined_bytes")) == (7, 0)
    eventually(lambda: late.engine.stats().pool == "ok")
    late.generate(PROMPT)
    assert len(pages(tmp_path)) == 10


def test_a_prompt_that_is_longer_than_the_pool_keeps_its_head(llama, start_engine, tmp_path):
    engine, prompt = start_engine(llama, max_num_tokens=4 * BLOCK, **limited(tmp_path, 22)), random_prompt(30 * BLOCK)
    hits = []
    for _ in range(3):
        engine.engine.reset_cache()
        hits.append(engine.generate(prompt, max_tokens=1).cached.pool)
    assert hits == [0, 22 * BLOCK, 22 * BLOCK]
    assert f"({22 * BLOCK} tokens)" in engine.worker._connection.description


def test_pages_are_recorded_under_a_digest_of_their_salt(llama, start_engine, tmp_path):
    engine = start_engine(llama, pool=tmp_path)
    for salt in (None, "t1"):
        engine.generate(PROMPT, max_tokens=1, cache_salt=salt)
    assert query(tmp_path, "SELECT tenant, count(*) FROM pages GROUP BY tenant") == [(None, 10), (tenant_of("t1"), 10)]


def test_a_folder_in_memory_is_read_in_place(llama, start_engine, in_memory):
    a, b = (start_engine(llama, pool=in_memory) for _ in range(2))
    a.generate(PROMPT, max_tokens=1)
    store, keys = b.worker._connection.store, list(stored_pages(in_memory))
    eventually(lambda: all(place.address for place in store.locate(keys)))

    answer = b.generate(PROMPT)

    assert (answer.tokens, answer.cached) == (reference_tokens(llama, PROMPT), CachedTokens(pool=10 * BLOCK))
    assert b.metric("pool_pages_read_directly_total") == 10


def test_deleting_the_folder_resets_the_pool_under_running_servers(llama, start_engine, tmp_path):
    a, b = (start_engine(llama, pool=tmp_path / "pool") for _ in range(2))
    a.generate(PROMPT)
    shutil.rmtree(tmp_path / "pool")
    assert b.generate(PROMPT).cached == CachedTokens()
    assert len(pages(tmp_path / "pool")) == 10


def test_other_files_in_the_folder_are_left_alone_and_pages_are_private(llama, start_engine, tmp_path):
    (tmp_path / "notes.txt").write_text("x" * 100_000)
    start_engine(llama, **limited(tmp_path, 3)).generate(PROMPT[:50])
    assert (tmp_path / "notes.txt").stat().st_size == 100_000
    assert {file.stat().st_mode & 0o077 for file in tmp_path.glob("kvrelay-v2/**/*")} == {0}


def test_a_path_that_cannot_be_a_folder_is_named():
    with pytest.raises(ConfigError, match="cannot use /dev/null/pool as a pool: Not a directory"):
        FolderStore(Path("/dev/null/pool"), None)
