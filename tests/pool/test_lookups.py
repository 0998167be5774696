"""Lookups for requests that wait. Deadlines are tested at their defaults, on the simulator's clock."""

import pytest

from kvrelay.core.request import CachedTokens
from tests.sim.world import World, make_spec
from tests.support.models import random_prompt


@pytest.fixture
def world():
    with World(make_spec(block=16)) as world:
        yield world


def publish(world, prompts):
    world.add_server(pages=512, connector="pool").generate_all(prompts, max_tokens=1)


@pytest.mark.parametrize("seconds", [0, 5, 100])
def test_prompts_that_are_published_while_they_wait_for_a_seat_hit(world, seconds):
    b = world.add_server(pages=512, connector="pool", max_batch_size=4)
    prompts = [world.prompt(513) for _ in range(8)]
    answers = [b.submit(prompt, max_tokens=8) for prompt in prompts]
    b.run_until(lambda: all(answer.tokens for answer in answers[:4]))
    publish(world, prompts[4:])
    world.loop.sleep(seconds)
    b.finish(*answers)
    assert all(map(b.is_right, answers))
    assert [answer.cached for answer in answers] == [CachedTokens()] * 4 + [CachedTokens(pool=512)] * 4


@pytest.mark.parametrize("seconds", [2, 100])
@pytest.mark.parametrize(
    "scarce",
    [{"pages": 40}, {"pages": 512, "max_num_tokens": 64}],
    ids=["room", "budget"],
)
def test_prompts_that_are_published_while_they_wait_behind_another_hit(world, scarce, seconds):
    b = world.add_server(connector="pool", **scarce)
    prompts = [world.prompt(513) for _ in range(4)]
    answers = [b.submit(prompt, max_tokens=8) for prompt in prompts]
    b.run_until(lambda: b.executor.plans)
    publish(world, prompts[1:])
    world.loop.sleep(seconds)
    b.finish(*answers)
    assert all(map(b.is_right, answers))
    assert (b.metric("pool_lookups_total"), b.metric("pool_hits_total")) == (4, 3)
    assert all(answer.cached.pool for answer in answers[1:])


def test_pages_that_go_while_a_prompt_waits_are_not_loaded(world):
    prompts = [world.prompt(513) for _ in range(2)]
    publish(world, prompts[1:])
    b = world.add_server(pages=512, connector="pool", max_batch_size=1)
    answers = [b.submit(prompt, max_tokens=8) for prompt in prompts]
    b.run_until(lambda: answers[0].tokens)
    world.store.objects.clear()
    world.loop.sleep(5)
    b.finish(*answers)
    assert (answers[1].cached, b.metric("pool_load_failures_total")) == (CachedTokens(), 0)


def test_steps_that_outlast_a_lease_still_admit_and_hit(world):
    prompts = [world.prompt(65) for _ in range(3)]
    publish(world, prompts)
    b = world.add_server(connector="pool")
    answers = [b.submit(prompt, max_tokens=1) for prompt in prompts]
    for _ in range(4):
        b.tick(3)
    assert [answer.cached for answer in answers] == [CachedTokens(pool=64)] * 3


@pytest.mark.parametrize(("seats", "bound"), [(4, 4), (256, 32)])
@pytest.mark.slow
def test_a_burst_is_looked_up_as_seats_come_free_and_no_lookup_fails(world, seats, bound):
    b = world.add_server(pages=1024, connector="pool", pool={"role": "consumer"}, max_batch_size=seats)
    world.store.latency = 0.02
    answers = [b.submit(world.prompt(17), max_tokens=1) for _ in range(2000)]
    b.tick()
    at_once = len(b.connector.scheduler.lookups)
    while not answers[-1].is_done:
        b.step()
        world.loop.sleep(0.01)
    b.finish(*answers)
    assert (b.metric("pool_lookup_failures_total"), b.metric("pool_lookups_total"), at_once) == (0, 2000, bound)


@pytest.mark.slow
def test_two_thousand_cold_prompts_on_a_folder_are_all_looked_up(llama, start_engine, tmp_path):
    """On real threads a lookup can be late for want of a core, so this one waits, and counts the lookups under way."""
    engine = start_engine(llama, pool=tmp_path, cache={"max_tokens": 1 << 16}, max_batch_size=64)
    lookups, at_once = engine.engine._connector.scheduler.lookups, []
    answers = [engine.submit(random_prompt(65, seed), max_tokens=1) for seed in range(2000)]
    engine.run_until(lambda: at_once.append(len(lookups)) or engine.engine.is_idle, seconds=200)
    assert {(answer.finish_reason, answer.cached) for answer in answers} == {("length", CachedTokens())}
    assert (engine.metric("pool_lookup_failures_total"), engine.metric("pool_lookups_total")) == (0, 2000)
    assert 0 < max(at_once) <= 64, "more were looked up than had a seat"
