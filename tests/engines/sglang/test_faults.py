"""A failing pool costs SGLang a hit, and never gives it a wrong page."""

import ctypes
import shutil

import pytest
import torch

from kvrelay.pool.stores.base import PageWrite
from tests.engines.sglang.caches import PAGE
from tests.support.models import random_prompt
from tests.support.mooncake import Owner
from tests.support.waiting import eventually

PROMPT = random_prompt(12 * PAGE)
BAD = 5


def damage(cache, block):
    """Flips one bit of a stored page, through the store's own calls."""
    connection, name = cache.connection, cache.page_name(PROMPT, block)
    size = connection.context.spec.page_bytes
    page = (ctypes.c_ubyte * size)()
    connection.store.register(ctypes.addressof(page), size)
    connection.store.read([name.key], [ctypes.addressof(page)], size)
    assert any(page)
    page[size // 2] ^= 1
    connection.store.remove([name.key])
    connection.store.write([PageWrite(*name, ctypes.addressof(page))], size)


def test_a_damaged_page_ends_the_hit_and_is_replaced(pool, start):
    writer, reader = start(pool), start(pool)
    computed = writer.compute(PROMPT)
    damage(writer, BAD)
    assert reader.prefetch(PROMPT) == BAD * PAGE
    assert torch.equal(reader.prefetched(), computed["kv"][:, : BAD * PAGE])
    assert reader.counter("pages_rejected") == 1

    start(pool).compute(PROMPT)
    assert start(pool).prefetch(PROMPT) == len(PROMPT)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_page_that_overflowed_is_not_reused(dtype, folder_pool, start):
    start(folder_pool, dtype=dtype).compute(PROMPT, overflow_at=BAD * PAGE + 3)
    assert start(folder_pool, dtype=dtype).prefetch(PROMPT) == BAD * PAGE


def test_a_frozen_master(mooncake_pool, master, start):
    computed, reader = start(mooncake_pool).compute(PROMPT), start(mooncake_pool)
    breakers = reader.connection.client.breakers
    master.freeze()
    assert reader.prefetch(PROMPT) == 0
    reader.compute(random_prompt(len(PROMPT), 1))
    eventually(lambda: not breakers.index_is_up)
    master.thaw()
    eventually(lambda: breakers.index_is_up)
    assert reader.prefetch(PROMPT) == len(PROMPT)
    assert torch.equal(reader.prefetched(), computed["kv"])


@pytest.mark.parametrize("fault", [Owner.freeze, Owner.kill])
def test_a_peer_that_stops(fault, mooncake_pool, master, start):
    owner = Owner(master.pool).wait_ready()
    try:
        pool = mooncake_pool | {"segment_size": 0, "direct_reads": False}
        start(pool).compute(PROMPT)
        before, after = start(pool), start(pool)
        assert before.prefetch(PROMPT) == len(PROMPT)
        fault(owner)
        assert after.prefetch(PROMPT) == 0
        assert (after.counter("hits"), after.counter("load_failures")) == (1, 1)
    finally:
        owner.kill()


def test_a_folder_that_is_replaced_by_a_file(folder_pool, start, tmp_path):
    cache = start(folder_pool)
    shutil.rmtree(tmp_path / "pool")
    (tmp_path / "pool").touch()
    assert cache.prefetch(PROMPT) == 0
    cache.compute(PROMPT)
    assert cache.counter("pages_saved") == 0
