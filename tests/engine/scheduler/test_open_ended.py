"""Replies with no `max_tokens`, on a server that reserves room for replies."""

import pytest

from kvrelay.core.request import CachedTokens
from tests.sim.world import World, make_spec

CONTEXT = 200


@pytest.fixture
def server():
    with World(make_spec(block=4), context=CONTEXT) as world:
        yield world.add_server(pages=CONTEXT // 4 + 10, cache_transceiver_config={}, overlap=1)


def test_they_all_begin_at_once_and_all_end_though_the_cache_holds_only_one(server):
    answers = [server.submit([first] * 8, max_tokens=None) for first in range(5)]
    sequences = list(server.scheduler._waiting.values())
    server.tick()
    assert (server.metric("requests_running"), server.metric("pages_in_use")) == (5, 5 * 2)

    server.finish(*answers)
    assert all(server.is_right(answer) and answer.cached == CachedTokens() for answer in answers)
    assert {len(answer.tokens) for answer in answers} == {CONTEXT - 8}
    assert sequences[0].attempt == 0 < max(seq.attempt for seq in sequences) <= 4


def test_an_older_one_gives_way_to_a_reply_that_was_promised_its_room(server):
    open_ended = server.submit([0] * 100, max_tokens=None)
    server.run_until(lambda: open_ended.tokens)
    bounded = server.submit([1] * 8, max_tokens=110)
    [promised] = server.scheduler._waiting.values()

    server.finish(bounded)
    assert (promised.attempt, server.metric("preemptions_total"), open_ended.is_done) == (0, 1, False)
    server.finish(open_ended)
    assert all(server.is_right(answer) and answer.cached == CachedTokens() for answer in (open_ended, bounded))
