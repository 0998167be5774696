"""Budgets, preemption and refusal, on the simulator's device."""

import pytest

from kvrelay.core.request import CachedTokens
from tests.sim.world import World, make_spec

NO_EVICT = {"scheduler_config": {"capacity_scheduler_policy": "GUARANTEED_NO_EVICT"}}


@pytest.fixture
def world():
    with World(make_spec(block=4)) as world:
        yield world


@pytest.mark.parametrize("budget", [1, 3, 10])
def test_no_step_exceeds_the_budget_or_the_batch_size(world, budget):
    server = world.add_server(max_num_tokens=budget, max_batch_size=2, overlap=1)
    answers = server.generate_all([world.prompt(length) for length in (1, 9, 30, 4)])
    assert all(map(server.is_right, answers))
    assert max(sum(len(chunk.tokens) for chunk in plan.chunks) for plan in server.executor.plans) == budget
    assert max(len(plan.chunks) for plan in server.executor.plans) <= 2


def test_the_next_step_is_planned_before_this_one_has_given_its_token(world):
    server = world.add_server(overlap=1)
    assert server.is_right(server.generate(world.prompt(5), max_tokens=4))
    assert [plan.chunks[0].fed_by for plan in server.executor.plans] == [None, 0, 0, 0]


@pytest.mark.parametrize("overlap", [0, 1])
def test_the_newest_request_is_preempted_and_its_cached_count_does_not_grow(world, overlap):
    server = world.add_server(pages=12, overlap=overlap)
    answers = [server.submit(world.prompt(12), max_tokens=16) for _ in range(3)]
    sequences = list(server.scheduler._waiting.values())

    server.run_until(lambda: server.metric("preemptions_total"))
    assert [seq.attempt for seq in sequences] == [0, 0, 1]
    server.finish(*answers)
    assert all(map(server.is_right, answers))
    assert [seq.cached for seq in sequences] == [CachedTokens()] * 3


def test_a_prefill_that_finds_no_page_preempts_too(world):
    """The older request's load fails, and a newer one has meanwhile grown into the room."""
    prompt = world.prompt(29)
    world.add_server(connector="pool").generate(prompt, max_tokens=1)
    server = world.add_server(pages=12, connector="pool")
    world.store.read = lambda *_: 1 / 0
    world.store.latency = 0.5
    older = server.submit(prompt, max_tokens=1)
    server.run_until(lambda: server.scheduler.loads)
    newer = server.submit(world.prompt(3), max_tokens=40)

    server.finish(older, newer)
    assert server.is_right(older) and server.is_right(newer)
    assert server.metric("preemptions_total") == 1


def test_guaranteed_no_evict_waits_instead_of_preempting(world):
    server = world.add_server(pages=12, **NO_EVICT)
    answers = server.generate_all([world.prompt(12) for _ in range(3)], max_tokens=16)
    assert all(map(server.is_right, answers))
    assert server.metric("preemptions_total") == 0


def test_a_preempted_request_looks_the_pool_up_afresh(world):
    server = world.add_server(pages=12, connector="pool")
    answers = server.generate_all([world.prompt(12) for _ in range(3)], max_tokens=30)
    assert all(server.is_right(answer) and answer.cached == CachedTokens() for answer in answers)
    assert server.metric("preemptions_total") > 0
    assert server.metric("pool_pages_loaded_total") > 0, "it should find what it saved before"


@pytest.mark.parametrize("latency", [0.02, 3.0])
def test_a_tiny_cache_with_slow_saves_does_not_poison_the_pool(world, latency):
    a = world.add_server(
        pages=10, connector="pool", overlap=1, pool={"staging_buffer_bytes": 0, "load_timeout_ms": 9000}
    )
    world.store.latency = latency
    prompts = [world.prompt(13) for _ in range(8)]
    answers = a.generate_all(prompts, max_tokens=20)
    assert a.metric("preemptions_total") >= 3

    world.store.latency = 0.0002
    b = world.add_server(connector="pool")
    replays = b.generate_all([prompt + answer.tokens for prompt, answer in zip(prompts, answers, strict=True)])
    assert all(map(b.is_right, replays))
    assert sum(answer.cached.pool for answer in replays) > 0


@pytest.mark.parametrize(
    ("length", "max_tokens", "settings", "field", "words"),
    [
        (33, 1, {}, "prompt", "33 prompt tokens and 1 to generate need 9 pages; the KV cache has 8 (32 tokens)"),
        (20, 14, {}, "max_tokens", "20 prompt tokens and 14 to generate need 9 pages"),
        (20, 1, {"enable_chunked_prefill": False, "max_num_tokens": 16}, "prompt", "20 tokens, but with chunked"),
        (0, 1, {}, "prompt", "empty"),
    ],
)
def test_a_request_that_can_never_fit_is_refused_on_arrival(world, length, max_tokens, settings, field, words):
    failure = world.add_server(pages=8, **settings).generate(world.prompt(length), max_tokens=max_tokens).failure
    assert (failure.kind, failure.field) == ("invalid", field)
    assert words in failure.message


@pytest.mark.parametrize("settings", [{}, NO_EVICT, {"connector": "pool"}, {"connector": "tiers"}])
def test_a_request_that_needs_every_page_runs(world, settings):
    server = world.add_server(pages=8, overlap=1, **settings)
    prompt = world.prompt(30)
    answers = server.generate_all([prompt, world.prompt(30), prompt], max_tokens=3)
    assert all(map(server.is_right, answers))


def test_a_full_queue_refuses_at_once(world):
    server = world.add_server(max_queued_requests=2)
    answers = server.generate_all([world.prompt(5) for _ in range(3)])
    assert [answer.failure and answer.failure.kind for answer in answers] == [None, None, "overloaded"]


@pytest.mark.parametrize("pooled", [False, True])
def test_fifty_requests_on_one_prefix_share_one_load_or_one_prefill(world, pooled):
    prefix = world.prompt(80)
    if pooled:
        world.add_server(connector="pool").generate([*prefix, 0], max_tokens=1)
    server = world.add_server(pages=400, connector="pool", max_num_tokens=32)
    world.store.latency = 0.01
    first, *rest = (server.submit(prefix + world.prompt(2)) for _ in range(50))
    server.run_until(lambda: server.metric("requests_running"))
    server.engine.abort(first.id)

    server.finish(*rest)
    assert all(map(server.is_right, rest))
    assert server.metric("prompt_tokens_computed_total") <= 49 * 2 + (0 if pooled else 80)
    assert world.store.reads <= (40 if pooled else 0)


def test_a_late_offer_may_use_the_pages_of_the_local_window_that_it_replaces():
    with World(make_spec(4, [(17, 0)])) as world:
        prompt = world.prompt(81)
        world.add_server(connector="pool").generate(prompt, max_tokens=1)
        server = world.add_server(pages=6, connector="pool", scheduler_config={"enable_prefix_aware_scheduling": False})
        server.generate(prompt[:21], max_tokens=1)
        answer = server.generate(prompt, max_tokens=1)
        assert (server.is_right(answer), answer.cached.total) == (True, 80)


def test_with_chunking_off_a_failed_load_is_not_starved_by_streams(world):
    prompt = world.prompt(32)
    world.add_server(connector="pool").generate(prompt, max_tokens=1)
    server = world.add_server(pages=100, connector="pool", max_num_tokens=32, enable_chunked_prefill=False)
    world.store.read = lambda *_: 1 / 0
    stream, failed = server.submit(world.prompt(3), max_tokens=200), server.submit(prompt)
    server.finish(failed)
    assert server.is_right(failed)
    assert not stream.is_done
