"""A pool that misbehaves, on the simulator's clock, where a deadline can be asserted exactly."""

import logging

import pytest

from kvrelay.core.request import CachedTokens
from kvrelay.pool.background import IndexCall
from kvrelay.pool.stores.base import Location, Read, Write
from tests.sim.clock import VirtualBackground
from tests.sim.world import World, make_spec

FROZEN = 30.0


@pytest.fixture
def world():
    with World(make_spec(block=4)) as world:
        yield world


def pooled(world, length=41):
    prompt = world.prompt(length)
    world.add_server(pages=length, connector="pool").generate(prompt, max_tokens=1)
    return prompt


def timed(server, prompt, **options):
    began, answer = server.world.loop.time(), server.submit(prompt, **options)
    while not answer.is_done:
        server.tick(0.005)
    assert server.is_right(answer)
    return answer.cached, server.world.loop.time() - began


@pytest.mark.parametrize("async_load", [True, False])
def test_lookups_always_say_yes_and_reads_always_fail(world, async_load):
    store, reads = world.store, []
    store.contains = lambda keys: [True] * len(keys)
    store.locate = lambda keys: [Location(world.spec.page_bytes, "liar")] * len(keys)
    store.read = lambda keys, *_: reads.append(keys) or [Read.FAILED] * len(keys)
    server = world.add_server(connector="pool", pool={"async_load": async_load})

    assert [timed(server, world.prompt(41))[0] for _ in range(2)] == [CachedTokens()] * 2
    assert len(reads) == 1, "the peer rests after its first failure"
    assert server.engine.stats().pool == "degraded"


def test_a_frozen_store_delays_one_request_by_the_timeout_and_hits_resume_by_themselves(world):
    prompts = [pooled(world) for _ in range(3)]
    server = world.add_server(connector="pool", pool={"load_timeout_ms": 500})
    world.store.latency = FROZEN

    assert timed(server, world.prompt(4))[1] < 0.05, "a short prompt does not need the pool"
    assert timed(server, prompts[0]) == (CachedTokens(), pytest.approx(0.5, abs=0.05))
    assert server.engine.stats().pool == "degraded"
    assert timed(server, prompts[1])[1] < 0.05

    world.store.latency = 0.0002
    server.run_until(lambda: server.engine.stats().pool == "ok")
    assert timed(server, prompts[2])[0] == CachedTokens(pool=40)


def test_only_one_request_waits_for_a_frozen_peer_and_the_first_after_it_thaws_hits(world, monkeypatch):
    prompts, call_store = [pooled(world) for _ in range(5)], VirtualBackground.call_store
    server = world.add_server(connector="pool", pool={"role": "consumer", "load_timeout_ms": 500})

    def freeze_reads(background, call):
        return call_store(background, call) if isinstance(call, IndexCall) else background._later(FROZEN, call)

    monkeypatch.setattr(VirtualBackground, "call_store", freeze_reads)
    waits = []
    for prompt in prompts[:4]:
        waits.append(timed(server, prompt)[1])
        world.loop.sleep(20)  # longer than each rest
    assert waits[0] > 0.2 > max(waits[1:])
    assert server.metric("pool_breaker_trips_total") == 4

    monkeypatch.undo()
    assert timed(server, prompts[4])[0] == CachedTokens(pool=40)


@pytest.mark.parametrize("async_load", [True, False])
def test_a_load_that_crawls_ends_by_the_timeout_plus_its_time_to_recompute(world, async_load):
    prompt = pooled(world, 201)
    settings = {"load_timeout_ms": 500, "transfer_batch_size": 1, "async_load": async_load}
    server = world.add_server(connector="pool", pool=settings)
    world.store.latency = 0.1
    cached, seconds = timed(server, prompt)
    assert 0 < cached.pool < 200
    assert seconds < 0.1 + 0.5 + 200 * 0.001 + 0.1


@pytest.mark.parametrize("spare", [0, 4])
def test_late_bytes_never_reach_a_live_page_and_what_is_set_aside_is_bounded(world, spare):
    prompts = [pooled(world) for _ in range(12)]
    server = world.add_server(pages=12, connector="pool", spare=spare, pool={"role": "consumer"})
    aimed_at = []
    world.store.read = lambda keys, addresses, size: aimed_at.extend(addresses) or [Read.FAILED] * len(keys)
    server._check_conservation = lambda: None
    for peer, prompt in enumerate(prompts):  # a peer that has failed before is asked for only one page
        world.store.locate = lambda keys, peer=peer: [Location(world.spec.page_bytes, str(peer))] * len(keys)
        answer = server.submit(prompt, max_tokens=7)
        while not answer.is_done:
            for address in aimed_at:
                world.memory[address][:] = [0] * 5
            server.tick()
        assert server.is_right(answer)
        world.loop.sleep(FROZEN)

    assert server.metric("quarantined_bytes") == (16 + spare) * world.spec.page_bytes
    assert (server.metric("pages_in_use"), server.metric("pages_capacity")) == (0, 12)
    del world.store.read, world.store.locate
    assert timed(server, prompts[0])[0] == CachedTokens(pool=40)


def test_ranks_that_lose_different_pages_do_not_shrink_the_cache():
    with World(make_spec(block=4), ranks=2) as world:
        prompts, read = [pooled(world) for _ in range(2)], world.store.read
        server = world.add_server(pages=12, connector="pool", spare=4, pool={"role": "consumer"})
        server._check_conservation = lambda: None
        for prompt, failing in zip(prompts, world.keys_by_rank, strict=True):
            world.store.read = lambda keys, *rest, rank=failing: (
                [Read.FAILED] * len(keys) if rank.heads_in(keys[0]) == rank.heads else read(keys, *rest)
            )
            assert timed(server, prompt, max_tokens=7)[0] == CachedTokens()
            world.loop.sleep(FROZEN)

        assert server.pool.capacity == 12
        assert not server.pool._spare, "each rank must have lost pages"


def test_a_slow_link_is_no_reason_to_replace_stored_pages(world):
    prompt, removed = pooled(world, 201), []
    server = world.add_server(connector="pool", pool={"load_timeout_ms": 500, "transfer_batch_size": 1})
    world.store.latency, world.store.remove = 0.11, removed.extend
    assert 0 < server.generate(prompt).cached.pool < 200
    assert removed == []


def test_an_index_that_is_slow_but_within_the_timeout_is_not_waited_for(world):
    server = world.add_server(connector="pool")
    world.store.latency = 1.5
    assert timed(server, world.prompt(9))[1] < 0.6
    assert timed(server, world.prompt(9))[1] < 0.05
    assert server.engine.stats().pool == "degraded"


def test_a_burst_of_lookups_does_not_trip_the_breaker(world, caplog):
    server = world.add_server(connector="pool", pool={"role": "consumer", "load_timeout_ms": 200})
    world.store.latency = 0.1
    assert all(map(server.is_right, server.generate_all([world.prompt(5) for _ in range(150)], max_tokens=1)))
    server.run_until(lambda: server.metric("pool_lookup_failures_total") > 0, seconds=1)
    assert caplog.text.count("too slow for this many lookups") == 1
    assert server.metric("pool_breaker_trips_total") == 0


def freeze_during_a_load(server, prompt):
    server.world.store.latency = 0.01
    answer = server.submit(prompt)
    server.run_until(lambda: server.scheduler.loads)
    server.world.store.latency = 1000
    return answer


def test_a_request_that_shares_only_a_head_does_not_wait_out_a_frozen_load(world):
    prompt = pooled(world)
    server = world.add_server(connector="pool", pool={"load_timeout_ms": 20_000})
    freeze_during_a_load(server, prompt)
    assert timed(server, [*prompt[:4], (prompt[4] + 1) % 5, *prompt[5:]])[1] < 1.1, "one wait, and its own lookup"


def test_a_request_that_shares_all_of_a_frozen_load_does_not_try_it_again(world):
    prompt = pooled(world)
    server = world.add_server(connector="pool", pool={"load_timeout_ms": 20_000})
    freeze_during_a_load(server, prompt)
    assert timed(server, prompt)[1] < 0.6


def test_a_timeout_longer_than_the_engines_patience_still_ends_in_an_answer(world):
    prompt = pooled(world)
    server = world.add_server(pages=12, connector="pool", pool={"load_timeout_ms": 90_000})
    answer = freeze_during_a_load(server, prompt)
    server.finish(answer)
    assert server.is_right(answer)


def test_room_for_one_and_a_half_prompts_with_slow_reads(world):
    hits = [pooled(world) for _ in range(8)]
    server = world.add_server(pages=16, connector="pool", overlap=1)
    world.store.latency = 0.01
    answers = server.generate_all([prompt for hit in hits for prompt in (hit, world.prompt(41))])
    assert all(map(server.is_right, answers))
    assert [answer.cached.total for answer in answers[::2]] == [40] * 8


def test_two_hundred_streams_dropped_during_slow_loads_and_saves(world):
    prompts = [pooled(world) for _ in range(10)]
    server = world.add_server(pages=100, connector="pool", overlap=0.5)
    world.store.latency = 0.01
    bystander, open_streams = server.submit(world.prompt(9), max_tokens=200), []
    for _ in range(200):
        open_streams.append(server.submit(world.rng.choice(prompts) + world.prompt(9), max_tokens=50))
        for _ in range(world.rng.randrange(8)):
            server.tick(0.003)
        if len(open_streams) > 3:
            server.engine.abort(open_streams.pop(world.rng.randrange(4)).id)
    for stream in open_streams:
        server.engine.abort(stream.id)
    server.drain()

    assert server.is_right(bystander)
    assert server.metric("pool_pages_loaded_total") > 50
    assert server.metric("pages_in_use") == 0
    assert server.is_right(server.generate(world.prompt(400), max_tokens=1))


@pytest.mark.parametrize("spare", [0, 4])
def test_a_store_whose_writes_hang_never_stalls_serving(world, spare):
    settings = {"staging_buffer_bytes": 0, "role": "producer"}
    server = world.add_server(pages=11, connector="pool", spare=spare, pool=settings)
    world.store.latency = FROZEN
    assert max(timed(server, world.prompt(41))[1] for _ in range(5)) < 0.2
    assert server.metric("pool_pages_shed_total") > 0


def test_old_windows_are_shed_first_and_then_tails():
    with World(make_spec(4, [(5, 0), (None, 0)])) as world:
        server = world.add_server(pages=20, connector="pool", pool={"staging_buffer_bytes": 0, "role": "producer"})
        world.store.latency = 0.3
        server.finish(server.submit(world.prompt(33), max_tokens=1))
        server.finish(server.submit(world.prompt(25), max_tokens=1))
        backlog = server.connector.worker._saver._backlog.values()
        first = [(save.ref.group, save.ref.block) for save in (queued.save for queued in backlog) if save.save_id < 16]
        assert first == [(1, block) for block in range(7)], "of 16 pages one was staged, and 8 had to go"


def test_saves_retry_while_the_pool_makes_room(world):
    server, write = world.add_server(connector="pool"), world.store.write
    world.store.write = lambda pages, size: (
        write(pages, size) if world.loop.time() > 1.2 else [Write.NO_ROOM] * len(pages)
    )
    server.generate(world.prompt(41), max_tokens=1)
    assert (server.metric("pool_pages_saved_total"), server.metric("pool_save_failures_total")) == (10, 0)


def test_a_waiting_request_renews_its_lease(world):
    """Only the next in line does. The pages of the one behind it go, which shows that the pool is evicting."""
    prompts, lookups, contains = [pooled(world), pooled(world)], [], world.store.contains
    server = world.add_server(pages=12, connector="pool", pool={"role": "consumer"})
    hog = server.submit(world.prompt(4), max_tokens=40)
    server.run_until(lambda: len(hog.tokens) > 6)
    world.store.contains = lambda keys: lookups.append(len(keys)) or contains(keys)
    first, behind = map(server.submit, prompts)
    while not hog.is_done:
        server.tick(0.1)
        world.store.evict_unleased()
    assert lookups.count(10) >= 4
    server.finish(first, behind)
    assert server.is_right(first) and server.is_right(behind)
    assert (first.cached, behind.cached) == (CachedTokens(pool=40), CachedTokens())
    assert (server.metric("pool_lookups_total"), server.metric("pool_load_failures_total")) == (2, 0)


def test_the_periodic_log_line_has_the_figures(world, caplog):
    prompt = pooled(world)
    world.add_server(connector="pool", pool={"stats_interval": 5}).generate(prompt, max_tokens=1)
    with caplog.at_level(logging.INFO, "kvrelay"):
        world.loop.sleep(6)
    assert "pool: 1 lookups, 1 hits, 0 holes; loaded 720B, saved 0B" in caplog.text
