"""What stays in the device cache, on the simulator's device."""

import pytest

from kvrelay.core.request import CachedTokens
from kvrelay.core.retention import Retention, TokenRangeRetention
from tests.sim.world import World, make_spec


@pytest.fixture
def world():
    with World(make_spec(block=4)) as world:
        yield world


def cached(server, prompt):
    """The whole blocks that a request would hit, found without disturbing their age."""
    server.submit(prompt)
    (seq,) = server.scheduler._waiting.values()
    server.engine.abort(seq.id)
    return server.cache.match(seq.content, seq.content.prefix.num_tokens)


def fill(server, *retentions):
    """Three pages and a partial one for each."""
    prompts = [[i, i, *server.world.prompt(11)] for i in range(len(retentions))]
    for prompt, retention in zip(prompts, retentions, strict=True):
        server.generate(prompt, max_tokens=1, retention=retention)
    return prompts


def retain(priority, duration_ms=None, end=None):
    return Retention((TokenRangeRetention(0, end, priority, duration_ms),))


def test_the_oldest_goes_first_and_its_tail_before_its_head(world):
    server = world.add_server(pages=9, cache={"enable_partial_reuse": False})
    prompts = fill(server, None, None, None)
    assert [cached(server, prompt) for prompt in prompts] == [8, 12, 12]


def test_a_hit_makes_a_prefix_young_again(world):
    server = world.add_server(pages=8, cache={"enable_partial_reuse": False})
    a, b = fill(server, None, None)
    server.generate(a, max_tokens=1)
    server.generate([4, 4, *world.prompt(11)], max_tokens=1)
    assert [cached(server, prompt) for prompt in (a, b)] == [12, 4]


@pytest.mark.parametrize(
    ("retentions", "expected"),
    [
        ((retain(80), None, None), [12, 0, 12]),
        ((retain(80, end=4), None, None), [4, 8, 12]),
        ((None, retain(10), None), [12, 0, 12]),
        ((retain(80, duration_ms=60_000), None, None), [12, 0, 12]),
        ((retain(80, duration_ms=1), None, None), [0, 12, 12]),
    ],
)
def test_priority_comes_before_age_until_it_expires(world, retentions, expected):
    server = world.add_server(pages=7, cache={"enable_partial_reuse": False})
    assert [cached(server, prompt) for prompt in fill(server, *retentions)] == expected


def test_a_later_request_cannot_lower_a_priority(world):
    server = world.add_server(pages=7, cache={"enable_partial_reuse": False})
    (precious,) = fill(server, retain(100))
    server.generate(precious, max_tokens=1, retention=retain(100, duration_ms=1))
    server.generate_all([[first, 4, *world.prompt(11)] for first in (1, 2, 3)], max_tokens=1)
    assert cached(server, precious) == 12


def test_generated_blocks_take_the_decode_priority(world):
    server = world.add_server(pages=7, cache={"enable_partial_reuse": False})
    (older,) = fill(server, None)
    prompt = [3, 3, 3, 3]
    reply = server.generate(prompt, max_tokens=9, retention=Retention(decode_retention_priority=0)).tokens
    server.generate([4, 4, *world.prompt(7)], max_tokens=1)
    assert (cached(server, older), cached(server, prompt + reply)) == (12, 4)


@pytest.mark.parametrize(("shared", "expected"), [(10, 10), (3, 3), (14, 14), (15, 14)])
def test_part_of_a_block_is_reused_by_copy(world, shared, expected):
    server = world.add_server()
    original = world.prompt(15)
    server.generate(original[:14], max_tokens=1)
    branch = [*original[:shared], (original[min(shared, 14)] + 1) % 5, 0]

    answer = server.generate(branch)
    again = server.generate(original)

    assert (server.is_right(answer), answer.cached) == (True, CachedTokens(device=expected))
    assert (server.is_right(again), again.cached) == (True, CachedTokens(device=14)), "the source must be untouched"


def test_partial_reuse_respects_the_salt_and_its_switch(world):
    prompt = world.prompt(7)
    for cache, salt, expected in (({}, None, 6), ({}, "other", 0), ({"enable_partial_reuse": False}, None, 4)):
        server = world.add_server(cache=cache)
        server.generate(prompt)
        assert server.generate(prompt, cache_salt=salt).cached.total == expected


def test_with_reuse_off_nothing_is_kept_but_the_pool_still_serves(world):
    prompt = world.prompt(13)
    alone, pooled = (world.add_server(connector=kind, cache={"enable_block_reuse": False}) for kind in (None, "pool"))
    assert [alone.generate(prompt).cached for _ in range(2)] == [CachedTokens()] * 2
    assert [pooled.generate(prompt).cached for _ in range(3)] == [CachedTokens(), *[CachedTokens(pool=12)] * 2]
