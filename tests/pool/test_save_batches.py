"""How many pages go into one write, on the simulator's clock."""

import pytest

from kvrelay.core.request import CachedTokens
from kvrelay.pool import worker
from kvrelay.pool.background import IndexCall
from tests.sim.clock import VirtualBackground
from tests.sim.world import World, make_spec

BLOCK, PAGES, SMALL = 4, 60, 2


@pytest.fixture
def world(monkeypatch):
    spec = make_spec(block=BLOCK)
    monkeypatch.setattr(worker, "_BYTES_PER_CALL", SMALL * spec.page_stride_bytes)
    with World(spec) as world:
        yield world


def add_server(world, cells=128, **pool):
    pool["staging_buffer_bytes"] = cells * world.spec.page_stride_bytes
    return world.add_server(pages=4 * PAGES, connector="pool", pool=pool, max_num_tokens=2 * PAGES * BLOCK)


def sizes_of_writes(world, server):
    """For a new prompt, all of which must reach the pool."""
    sizes, write, prompt = [], world.store.write, world.prompt(PAGES * BLOCK + 1)
    world.store.write = lambda pages, size: sizes.append(len(pages)) or write(pages, size)
    server.generate(prompt, max_tokens=1)
    world.store.write, world.store.latency = write, 0
    assert add_server(world).generate(prompt, max_tokens=1).cached == CachedTokens(pool=PAGES * BLOCK)
    return sizes


@pytest.mark.parametrize(("settings", "largest"), [({}, 16), ({"cells": 40}, 5), ({"transfer_batch_size": 3}, 3)])
def test_quick_writes_grow_to_a_writers_share_of_the_staging_or_to_the_batch_size(world, settings, largest):
    server = add_server(world, **settings)
    assert sizes_of_writes(world, server)[0] == SMALL
    sizes_of_writes(world, server)
    assert max(sizes_of_writes(world, server)) == largest


def test_writes_are_small_again_once_one_was_slow(world):
    server = add_server(world)
    for _ in range(2):
        sizes_of_writes(world, server)
    world.store.latency = 0.3
    assert max(sizes_of_writes(world, server)) > SMALL
    world.store.latency = 0.3
    assert set(sizes_of_writes(world, server)) == {SMALL}


def test_a_large_write_has_as_long_as_its_pages_would_have_in_small_ones(world, monkeypatch):
    """Writes of pages that are stored already are quick over a slow link too."""
    server, call_store = add_server(world), VirtualBackground.call_store
    for _ in range(2):
        sizes_of_writes(world, server)

    def slow_writes(background, call):
        return call_store(background, call) if isinstance(call, IndexCall) else background._later(6, call)

    monkeypatch.setattr(VirtualBackground, "call_store", slow_writes)
    server.generate(world.prompt(16 * BLOCK + 1), max_tokens=1)
    assert (server.metric("pool_pages_saved_total"), server.metric("pool_save_failures_total")) == (2 * PAGES + 16, 0)
