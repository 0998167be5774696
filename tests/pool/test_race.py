"""Loading from the end while computing from the start, on the simulator's clock."""

import asyncio
from functools import partial

import pytest

from kvrelay.core.request import CachedTokens
from kvrelay.pool.stores.base import Read
from tests.sim.world import World, make_spec

LENGTH = 1025
SECONDS_PER_TOKEN = 0.001
COLD = LENGTH * SECONDS_PER_TOKEN


def first_token(server, prompt):
    """(cached tokens, seconds), with each step taking its time."""
    loop, plans = server.world.loop, server.executor.plans
    began, answer, launch = loop.time(), server.submit(prompt, max_tokens=1), server.executor.launch

    def launch_slowly(plan):
        step = launch(plan)
        loop.sleep(SECONDS_PER_TOKEN * sum(len(chunk.tokens) for chunk in plans[-1].chunks))
        return step

    server.executor.launch = launch_slowly
    while not answer.is_done:
        server.tick(0.0005)
    del server.executor.launch
    assert server.is_right(answer)
    return answer.cached, loop.time() - began


def reader_and_prompts(world, load_seconds, count=2, slow_ranks=(0,), **more_settings):
    """The reader has timed a prefill. Only reads are slow: a whole prefix takes `load_seconds` on two lanes."""
    prompts = [world.prompt(LENGTH) for _ in range(count)]
    world.add_server(pages=100, connector="pool").generate_all(prompts, max_tokens=1)
    settings = {"role": "consumer", "transfer_batch_size": 2, "load_timeout_ms": 20_000, **more_settings}
    reader = world.add_server(pages=100, connector="pool", max_num_tokens=256, pool=settings)
    first_token(reader, world.prompt(LENGTH))

    async def read_slowly(read, peer, keys, *rest):
        await asyncio.sleep(load_seconds * len(keys) / 16)
        return await read(peer, keys, *rest)

    for client in (reader.connectors[rank].worker.client for rank in slow_ranks):
        client.read = partial(read_slowly, client.read)
    return reader, prompts


@pytest.mark.parametrize(("load_seconds", "at_most"), [(COLD, 0.6), (3 * COLD, 0.85), (100 * COLD, 1.03)])
@pytest.mark.parametrize(("ranks", "slow_ranks"), [(1, [0]), (2, [0, 1]), (2, [0]), (3, [2])])
def test_a_slow_load_and_the_model_meet_in_the_middle(load_seconds, at_most, ranks, slow_ranks):
    with World(make_spec(block=32), ranks=ranks) as world:
        reader, prompts = reader_and_prompts(world, load_seconds, slow_ranks=slow_ranks)
        first_token(reader, prompts[0])
        world.loop.sleep(load_seconds)  # for reads that were overtaken to return, and be timed
        before = reader.metric("prompt_tokens_computed_total")

        cached, seconds = first_token(reader, prompts[1])

        assert seconds < at_most * COLD
        assert cached == CachedTokens(pool=LENGTH - (reader.metric("prompt_tokens_computed_total") - before))
        assert reader.metric("pool_load_failures_total") == 0
        reader.drain()
        assert reader.metric("pages_in_use") == 0


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_slow_load_is_left_whole_only_with_wait_for_pool(waits, ranks):
    with World(make_spec(block=32), ranks=ranks) as world:
        reader, prompts = reader_and_prompts(world, 3 * COLD, wait_for_pool=waits)
        assert [first_token(reader, prompt)[0] == CachedTokens(pool=LENGTH - 1) for prompt in prompts] == [waits] * 2


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_fast_load_is_left_whole(ranks):
    with World(make_spec(block=32), ranks=ranks) as world:
        reader, prompts = reader_and_prompts(world, COLD / 12, count=5)
        assert [first_token(reader, prompt)[0] for prompt in prompts] == [CachedTokens(pool=LENGTH - 1)] * 5


def test_a_windowed_model_skips_a_load_that_would_lose_and_later_tries_the_link_again():
    with World(make_spec(32, [(33, 0), (None, 0)])) as world:
        reader, prompts = reader_and_prompts(world, 2 * COLD, count=14)
        runs = [first_token(reader, prompt) for prompt in prompts]
        ratios = [round(seconds / COLD, 1) for _, seconds in runs]
        assert 1 < ratios[0] <= 1.5, "it takes a moment to learn that the link is slow"
        assert ratios[1] == 1
        assert 1 < max(ratios[2:]) <= 1.5
        assert reader.metric("pool_load_failures_total") == 0


def test_a_peer_that_froze_does_not_make_later_loads_look_slow():
    with World(make_spec(block=32)) as world:
        reader, prompts = reader_and_prompts(world, COLD / 12)
        client, locate = reader.connector.worker.client, world.store.locate
        client.timeout = 2
        del client.read

        def locate_then_freeze(keys):
            world.store.latency = 5
            return locate(keys)

        world.store.locate = locate_then_freeze

        cached, seconds = first_token(reader, prompts[0])
        assert cached == CachedTokens()
        assert seconds < 1.3 * COLD, "the model takes over long before the timeout"

        world.store.locate, world.store.latency = locate, 0.0002
        world.loop.sleep(10)
        assert first_token(reader, prompts[1])[0] == CachedTokens(pool=LENGTH - 1)


def test_only_what_the_model_took_over_is_offered_as_stored_already():
    with World(make_spec(block=32)) as world:
        stored = world.prompt(10 * 32 + 1)
        world.add_server(pages=100, connector="pool").generate(stored, max_tokens=1)
        reader = world.add_server(pages=100, connector="pool", pool={"load_timeout_ms": 20_000})
        first_token(reader, world.prompt(LENGTH))
        reader.drain()
        worker, saves = reader.connector.worker, []
        start = worker.start_load_kv
        worker.start_load_kv = lambda meta: saves.extend(meta.saves) or start(meta)
        worker.client.read = lambda _, keys, *rest: asyncio.sleep(10, [Read.MISSING] * len(keys))

        cached, _ = first_token(reader, stored + world.prompt(15 * 32))

        assert cached.total == 0
        assert [save.reused for save in saves] == [True] * 10 + [False] * 15
