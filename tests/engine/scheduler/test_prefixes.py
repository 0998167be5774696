"""Requests that wait for a slow load of which they share only the head."""

import pytest

from tests.sim.world import World, make_spec

SLOW = 0.4


@pytest.fixture
def world():
    with World(make_spec(block=4)) as world:
        yield world


def with_one_head(world, count):
    head = world.prompt(4)
    return [[*head, first, *world.prompt(36)] for first in range(count)]


def test_a_shared_block_costs_no_request_its_own_hit(world):
    prompts = with_one_head(world, 4)
    world.add_server(connector="pool").generate_all(prompts, max_tokens=1)
    server = world.add_server(connector="pool", pool={"load_timeout_ms": 20_000})
    world.background._copy_delay = lambda: 2 * SLOW

    answers = server.generate_all(prompts)

    assert all(map(server.is_right, answers))
    assert [answer.cached.total for answer in answers] == [40] * 4


@pytest.mark.parametrize("is_one_prompt", [False, True])
def test_a_request_does_not_give_up_its_hand_off_for_anothers(world, is_one_prompt):
    context, generation = (world.add_server(cache_transceiver_config={}) for _ in range(2))
    prompts = [world.prompt(41)] * 3 if is_one_prompt else with_one_head(world, 3)
    prefills = [context.submit(prompt, hands_off=True) for prompt in prompts]
    context.finish(*prefills)
    world.store.latency = SLOW

    answers = [generation.submit(prompt, ticket=each.ticket) for prompt, each in zip(prompts, prefills, strict=True)]
    generation.finish(*answers)

    assert all(map(generation.is_right, answers))
    assert generation.metric("prompt_tokens_computed_total") == 3
