"""What the engine says of pages that were on offer and were computed all the same, on the simulator's clock."""

import asyncio

import pytest

from kvrelay.core.request import CacheMiss
from kvrelay.pool.stores.base import Read
from tests.pool.test_race import COLD, LENGTH, first_token, reader_and_prompts
from tests.sim.world import World, make_spec


def last_answer(reader, prompt):
    first_token(reader, prompt)
    return reader.answers[max(reader.answers)]


@pytest.mark.parametrize(("load_seconds", "miss"), [(0.0001, None), (3 * COLD, CacheMiss("outrun", 64))])
def test_a_slow_load_is_outrun_from_the_end_of_the_local_hit(load_seconds, miss):
    with World(make_spec(block=32)) as world:
        reader, prompts = reader_and_prompts(world, load_seconds)
        first_token(reader, prompts[0][:65])
        answer = last_answer(reader, prompts[0])
        assert (answer.miss, answer.cached.total == LENGTH - 1) == (miss, miss is None)


def test_a_load_that_loses_a_page_has_failed():
    with World(make_spec(block=32)) as world:
        reader, prompts = reader_and_prompts(world, 0, wait_for_pool=True)
        reader.connector.worker.client.read = lambda _, keys, *rest: asyncio.sleep(0, [Read.MISSING] * len(keys))
        answer = last_answer(reader, prompts[0])
        assert (answer.miss, answer.cached.total) == (CacheMiss("load_failed", 0), 0)


def test_a_load_that_is_skipped_as_too_slow_was_outrun():
    with World(make_spec(32, [(33, 0), (None, 0)])) as world:
        reader, prompts = reader_and_prompts(world, 2 * COLD)
        answer = last_answer(reader, prompts[0])
        assert answer.miss == CacheMiss("outrun", answer.cached.total)
