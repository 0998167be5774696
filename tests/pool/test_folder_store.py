"""The embedded store, with real files."""

import errno
import fcntl
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from kvrelay.core.request import CachedTokens
from kvrelay.errors import ConfigError
from kvrelay.pool.stores import folder
from kvrelay.pool.stores.base import PageWrite, Write
from kvrelay.pool.stores.folder import FolderStore
from tests.support.engines import BLOCK, whole_blocks
from tests.support.models import random_prompt, reference_tokens

PROMPT = random_prompt(10 * BLOCK + 1)
PAGE_BYTES = 2 * 2 * 2 * BLOCK * 16 * 4 + 2 * 8


def pages(path):
    return list(path.glob("*/pages/*"))


def size_of(path):
    return sum(file.stat().st_size for file in path.glob("*/*/*"))


def limited(path, num_pages, **more):
    return {"kv_connector_config": {"folder_store": {"path": path, "max_size": num_pages * PAGE_BYTES, **more}}}


def file_of(engine, path, block):
    engine.submit(PROMPT)
    (seq,) = engine.engine._scheduler._waiting.values()
    engine.engine.abort(seq.id)
    return path / "kvrelay-v1/pages" / engine.worker.keys.key(0, seq.content.prefix.hashes[block])


DAMAGE = {
    "gone": lambda file, other: file.unlink(),
    "short": lambda file, other: file.write_bytes(file.read_bytes()[:-1]),
    "long": lambda file, other: file.write_bytes(file.read_bytes() + b"\0"),
    "altered": lambda file, other: file.write_bytes(b"\1" + file.read_bytes()[1:-1] + b"\1"),
    "zeroed": lambda file, other: file.write_bytes(bytes(PAGE_BYTES)),
    "another page": lambda file, other: shutil.copy(other, file),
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
        assert size_of(tmp_path) <= 25 * PAGE_BYTES

    reader = start_engine(llama, pool=tmp_path, role="consumer")
    hits = [reader.generate(prompt).cached.pool // BLOCK for prompt in prompts[-4:]]
    assert sum(hits) == len(pages(tmp_path)), "no stored page may be stranded behind an evicted head"
    assert any(0 < blocks < 10 for blocks in hits)


def test_writers_that_start_together_keep_to_one_limit(tmp_path):
    data = np.arange(1000, dtype=np.uint8)

    def write(name):
        store = FolderStore(tmp_path, 50_000)
        batches = ([PageWrite(f"{name}-{i}-{j}", "", data.ctypes.data) for j in range(5)] for i in range(40))
        return [result for batch in batches for result in store.write(batch, 1000)]

    with ThreadPoolExecutor(4) as threads:
        assert {result for results in threads.map(write, "abcd") for result in results} == {Write.DONE}
    assert 25_000 < size_of(tmp_path) <= 50_000
    assert {file.read_bytes() for file in pages(tmp_path)} == {data.tobytes()}


def test_what_a_killed_writer_left_is_counted_and_then_swept(tmp_path):
    store = FolderStore(tmp_path, 10_000)
    abandoned = store._reserve(8, 1000)
    data = np.zeros(1000, np.uint8)
    store.write([PageWrite(str(i), "", data.ctypes.data) for i in range(5)], 1000)
    assert size_of(tmp_path) == 10_000

    for path in abandoned:
        os.utime(path, (time.time() - 120,) * 2)
    FolderStore(tmp_path, 10_000)
    assert size_of(tmp_path) == 2000


@pytest.mark.slow
def test_a_full_disk_costs_saves_but_no_answer_and_leaves_no_litter(llama, start_engine, tmp_path, monkeypatch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("kvrelay.pool.saver._ROOM_SECONDS", 0)
    a = start_engine(llama, pool=tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(folder, "view", no_space)
        assert a.generate(PROMPT).tokens == reference_tokens(llama, PROMPT)
    assert (a.metric("pool_save_failures_total"), size_of(tmp_path)) == (10, 0)

    a.generate(PROMPT)
    assert start_engine(llama, pool=tmp_path).generate(PROMPT).cached == CachedTokens(pool=whole_blocks(PROMPT))


@pytest.mark.slow
def test_a_frozen_holder_of_the_lock_costs_only_saves(llama, start_engine, tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "_LOCK_SECONDS", 0.01)
    monkeypatch.setattr("kvrelay.pool.saver._ROOM_SECONDS", 0)
    start_engine(llama, pool=tmp_path).generate(PROMPT[:50])
    with (tmp_path / "kvrelay-v1/size").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        answer = start_engine(llama, pool=tmp_path).generate(PROMPT)
    assert (answer.tokens, answer.cached) == (reference_tokens(llama, PROMPT), CachedTokens(pool=48))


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
    assert {file.stat().st_mode & 0o077 for file in (tmp_path / "kvrelay-v1", *pages(tmp_path))} == {0}


def test_a_server_that_names_no_limit_adopts_the_folders(tmp_path):
    FolderStore(tmp_path, 500 << 30)
    assert FolderStore(tmp_path, None).max_bytes == 500 << 30


def test_a_path_that_cannot_be_a_folder_is_named():
    with pytest.raises(ConfigError, match="cannot use /dev/null/pool as a pool: Not a directory"):
        FolderStore(Path("/dev/null/pool"), None)
