"""Layer groups, reuse policies and conversations, on the simulator's device."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.core.layout import LayerSpec, group_layers
from kvrelay.core.request import CachedTokens, Request
from kvrelay.core.sampling import SamplingParams
from kvrelay.core.step import NO_PAGE
from kvrelay.engine.cache import conversations
from kvrelay.engine.cache.pages import PageAllocator
from tests.sim.world import World, make_spec

WINDOW = 9
"""With blocks of 4, a resume needs two sliding pages."""


@pytest.fixture
def world():
    with World(make_spec(4, [(WINDOW, 0), (None, 0)])) as world:
        yield world


def policy(name, turns=1):
    return {"cache": {"enable_partial_reuse": False, "block_reuse_config": {"policy": name, "max_num_turns": turns}}}


def sliding_blocks(server, tokens):
    """The blocks of `tokens` whose sliding page is cached."""
    server.submit([*tokens, 0])
    (seq,) = server.scheduler._waiting.values()
    server.engine.abort(seq.id)
    return [block for block in range(len(tokens) // 4) if server.cache.has_page(seq.content)(0, block)]


def converse(server, turns, conversation_id="c"):
    """Each turn adds 16 tokens and is answered with 16 that are computed, and one that is not."""
    history = []
    for _ in range(turns):
        history += server.world.prompt(16 - len(history) % 4)
        answer = server.generate(history, max_tokens=17, conversation_id=conversation_id)
        assert server.is_right(answer)
        history += answer.tokens
    return history


@pytest.mark.parametrize(
    ("sliding", "full", "sizes"), [(0, 7, [7]), (5, 1, [1] * 6), (22, 4, [4, 4, 4, 4, 4, 2, 4]), (13, 12, [13, 12])]
)
def test_layers_are_split_into_groups_of_one_size(sliding, full, sizes):
    groups = group_layers([LayerSpec(window=8)] * sliding + [LayerSpec()] * full)
    assert [len(group.layers) for group in groups] == sizes
    assert sorted(layer for group in groups for layer in group.layers) == list(range(sliding + full))


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    groups=st.lists(st.tuples(st.none() | st.integers(2, 12), st.integers(0, 5)), min_size=1, max_size=3),
    missing=st.sets(st.tuples(st.integers(0, 2), st.integers(0, 11)), max_size=6),
)
def test_a_hit_is_the_longest_prefix_that_every_group_can_serve(groups, missing):
    def can_resume(length):
        seen = (
            (group, token // 3)
            for group, (window, sinks) in enumerate(groups)
            for token in range(length)
            if window is None or token < sinks or token > length - window
        )
        return missing.isdisjoint(seen)

    expected = max(filter(can_resume, range(0, 37, 3)))
    assert make_spec(3, groups).longest_prefix(36, lambda *page: page not in missing) == expected


@pytest.mark.parametrize("sinks", [0, 6])
def test_twenty_windows_hold_one_window_and_one_chunk_and_the_sinks(sinks):
    with World(make_spec(4, [(16, sinks), (None, 0)])) as world:
        server = world.add_server(pages=100, max_num_tokens=8)
        assert server.is_right(server.generate(world.prompt(20 * 16), max_tokens=20))
        tables = [plan.chunks[0].pages[0] for plan in server.executor.plans]
        assert max(len(table) - table.count(NO_PAGE) for table in tables) == (16 + 8) // 4 + -(-sinks // 4)
        assert (NO_PAGE not in tables[-1][:2]) == bool(sinks)


def test_a_reader_loads_only_the_last_window_and_each_page_was_saved_before_it_slid_away(world):
    prompt = world.prompt(81)
    writer = world.add_server(pages=26, connector="pool", max_num_tokens=8, **policy("per_request"))
    writer.generate(prompt, max_tokens=1)
    assert writer.metric("pool_pages_saved_total") == 2 * 20

    for length, pages in ((81, 20 + 2), (41, 10 + 2)):
        reader = world.add_server(connector="pool")
        answer = reader.generate(prompt[:length])
        assert (reader.is_right(answer), answer.cached) == (True, CachedTokens(pool=length - 1))
        assert reader.metric("pool_pages_loaded_total") == pages


@pytest.mark.parametrize(("group", "block", "expected"), [(1, 6, 24), (0, 9, 36), (0, 8, 32), (0, 3, 40)])
def test_one_group_of_a_block_is_missing_from_the_pool(world, group, block, expected):
    prompt = world.prompt(41)
    world.add_server(connector="pool").generate(prompt, max_tokens=1)
    hashes = [block_hash for index, block_hash in world.expected[0] if index == group]
    del world.store.objects[world.keys.key(group, hashes[block])]

    reader = world.add_server(connector="pool")
    answer = reader.generate(prompt)
    assert (reader.is_right(answer), answer.cached) == (True, CachedTokens(pool=expected))


@pytest.mark.parametrize("connector", [None, "pool"])
@pytest.mark.parametrize(
    ("options", "conversation_id", "kept"),
    [
        (policy("all_reusable"), "c", list(range(24))),
        (policy("per_request"), "c", [1, 2, 3, 6, 7, 9, 10, 11, 14, 15, 17, 18, 19, 22, 23]),
        (policy("per_conversation"), None, [1, 2, 3, 6, 7, 9, 10, 11, 14, 15, 17, 18, 19, 22, 23]),
        (policy("per_conversation"), "c", [17, 18, 19, 22, 23]),
        (policy("per_conversation", turns=2), "c", [9, 10, 11, 14, 15, 17, 18, 19, 22, 23]),
    ],
)
def test_each_policy_keeps_its_windows_and_every_full_page(world, connector, options, conversation_id, kept):
    server = world.add_server(connector=connector, **options)
    history = converse(server, 3, conversation_id)
    assert sliding_blocks(server, history[:96]) == kept
    assert server.generate(history).cached == CachedTokens(device=96)


def test_a_turn_whose_reply_was_cut_from_the_history_resumes_at_the_prompts_end(world):
    server = world.add_server(**policy("per_conversation"))
    history = converse(server, 2)
    answer = server.generate([*history[:48], (history[48] + 1) % 5, 0], conversation_id="c")
    assert (server.is_right(answer), answer.cached.total) == (True, 48)


def test_a_page_that_another_plan_covers_stays(world):
    server = world.add_server(**policy("per_conversation"))
    history = converse(server, 1, "a")
    server.generate(history[:16], max_tokens=17, conversation_id="b")
    server.generate(history + world.prompt(30), conversation_id="a")
    assert sliding_blocks(server, history[:32]) == [1, 2, 3, 6, 7]


def test_a_cancelled_turn_leaves_the_old_plan_and_no_stuck_state(world):
    server = world.add_server(**policy("per_conversation"))
    history = converse(server, 1)
    server.engine.abort(server.submit(history + world.prompt(30), conversation_id="c").id)
    assert sliding_blocks(server, history[:32]) == [1, 2, 3, 6, 7]

    server.generate(history + world.prompt(30), conversation_id="c")
    assert sliding_blocks(server, history[:32]) == []


def test_a_second_request_at_once_is_served_but_makes_no_plan(world):
    server = world.add_server(**policy("per_conversation"))
    history = converse(server, 1)
    tracked = server.submit(world.prompt(5), max_tokens=90, conversation_id="c")
    second = server.submit(history + world.prompt(30), conversation_id="c")
    server.finish(second)
    server.engine.abort(tracked.id)
    assert server.is_right(second)
    assert sliding_blocks(server, history[:32]) == [1, 2, 3, 6, 7]


@pytest.mark.parametrize("pages", [64, 1 << 16])
def test_conversations_that_come_and_go_leave_a_bounded_table(pages):
    table, params = conversations.Conversations(PageAllocator(pages, lambda: 0), max_num_turns=1), SamplingParams()
    for number in range(3 * conversations.MAX_CONVERSATIONS):
        request = Request(number, [], params, conversation_id=str(number))
        table.begin(request)
        table.end(request, frozenset([(0, number)]))
    assert len(table) == len(table._covered) == min(2 * pages, conversations.MAX_CONVERSATIONS)


@pytest.mark.parametrize(("name", "fitting"), [("all_reusable", 7), ("per_request", 12), ("per_conversation", 12)])
def test_hits_fall_gradually_as_more_conversations_take_turns(world, name, fitting):
    def hot_share(count):
        server = world.add_server(pages=300, **policy(name))
        server.check = lambda: None
        histories, hot = [world.prompt(80) for _ in range(count)], []
        for turn in range(7):
            for index, history in enumerate(histories):
                answer = server.generate(history, max_tokens=1, conversation_id=str(index))
                hot += [answer.cached.total >= 76] * (turn >= 2)
                history += answer.tokens
        return sum(hot) / len(hot)

    shares = [hot_share(count) for count in (fitting, fitting + 2, fitting + 6)]
    assert shares[0] == 1
    assert shares == sorted(shares, reverse=True)
    assert shares[1] > 0.5, "just over capacity, plain eviction by age gives no hit at all"
    assert shares[2] > 0.2
