"""`explain_cache` through the Python API."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from kvrelay import LLM, SamplingParams
from kvrelay.config.settings import Settings
from kvrelay.core.request import CachedTokens, CacheMiss, Request, Token
from kvrelay.core.stats import Stats
from kvrelay.frontend.cache_misses import CacheMisses
from kvrelay.frontend.history import History
from tests.support.adapters import save_adapter
from tests.support.models import random_prompt

GREEDY = SamplingParams(max_tokens=40, temperature=0, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(model, tmp_path_factory):
    adapters = {"tuned": save_adapter(tmp_path_factory.mktemp("adapter"), model, 0)}
    with LLM(model, device="cpu", kv_cache_config={"max_tokens": 1024}, lora_adapters=adapters) as llm:
        yield llm


@pytest.fixture
def ask(llm, request):
    """Each test has a salt of its own."""

    def ask(prompt, params=GREEDY, **options):
        return llm.generate(prompt, params, **{"cache_salt": request.node.name, "explain_cache": True} | options)

    return ask


def changed(tokens, position):
    return [*tokens[:position], 1, *tokens[position + 1 :]]


@pytest.mark.parametrize("conversation_id", [None, "c"])
@pytest.mark.parametrize("position", [5, 64, 77, 120, 138])
def test_the_token_at_which_a_prompt_or_a_replayed_reply_changed(ask, conversation_id, position):
    first = ask(random_prompt(100), conversation_id=conversation_id, explain_cache=False)
    prompt = changed(first.prompt_token_ids + first.token_ids, position) + random_prompt(50, seed=1)
    second = ask(prompt, conversation_id=conversation_id)
    assert (first.cache_miss, second.cache_miss) == (None, CacheMiss("diverged", position))
    assert position // 32 * 32 <= second.cached_tokens <= position


def test_nothing_falls_short_when_a_prompt_is_repeated_or_continued(ask):
    first = ask(random_prompt(100))
    assert first.cache_miss == CacheMiss("new_prompt", 0)
    assert ask(random_prompt(100)).cache_miss is None
    following = ask(first.prompt_token_ids + first.token_ids + random_prompt(200, seed=1))
    assert (following.cache_miss, following.cached_tokens) == (None, 139)


def test_only_a_conversation_id_links_prompts_with_nothing_in_common(ask):
    ask(random_prompt(100), conversation_id="c")
    assert ask(random_prompt(100, seed=1), conversation_id="c").cache_miss == CacheMiss("diverged", 0)
    assert ask(random_prompt(100, seed=2), conversation_id="d").cache_miss == CacheMiss("new_prompt", 0)


def test_a_side_request_does_not_hide_the_turn_before(ask):
    ask(random_prompt(100), conversation_id="c")
    ask(random_prompt(100, seed=1), conversation_id="c")
    assert ask(changed(random_prompt(100), 70), conversation_id="c").cache_miss == CacheMiss("diverged", 70)


def test_another_salt_learns_nothing(ask):
    ask(random_prompt(100), conversation_id="c")
    for salt in (None, "another"):
        result = ask(changed(random_prompt(100), 70), conversation_id="c", cache_salt=salt)
        assert result.cache_miss == CacheMiss("new_prompt", 0)


def test_eviction_comes_before_a_later_change(ask):
    ask(random_prompt(500))
    ask(random_prompt(800, seed=1))
    result = ask(changed(random_prompt(500), 490))
    assert 0 < result.cached_tokens < 480
    assert result.cache_miss == CacheMiss("evicted", result.cached_tokens)


def test_another_adapter(ask):
    ask(random_prompt(100), conversation_id="c")
    assert ask(random_prompt(100), conversation_id="c", adapter="tuned").cache_miss == CacheMiss("adapter_changed", 0)


def test_a_scored_prompt(ask):
    ask(random_prompt(100))
    assert ask(random_prompt(100), replace(GREEDY, prompt_logprobs=0)).cache_miss == CacheMiss("prompt_scored", 0)


def second_miss(engine, cached=0, meanwhile=lambda: None, ticket=None, **settings):
    """Of a prompt that left another at token 64, and of which the engine found `cached` tokens."""
    misses = CacheMisses(Settings(model="any", **settings), engine, 32, History())
    misses.begin(Request(0, [5] * 100, GREEDY), explains=False).add(Token(0, 5, finish_reason="length"))
    turn = misses.begin(Request(1, changed([5] * 100, 64), GREEDY, ticket=ticket), explains=True)
    meanwhile()
    turn.add(Token(1, 5, CachedTokens(device=cached)))
    return turn.miss.reason, turn.miss.at_token


def test_pages_count_as_evicted_only_if_nothing_else_explains_their_absence():
    engine = SimpleNamespace(stats=Stats("ok", {"pool_lookup_failures_total": 3}))
    assert second_miss(engine, 32) == ("evicted", 32)
    assert second_miss(engine, 32, speculative_config={"decoding_type": "MTP"}) == ("diverged", 64)
    assert second_miss(engine, ticket="the ticket") == ("diverged", 64)
    assert second_miss(engine, kv_cache_config={"enable_block_reuse": False}) == ("reuse_disabled", 0)
    fail = partial(engine.stats.values.update, pool_lookup_failures_total=4)
    assert second_miss(engine, meanwhile=fail) == ("pool_unavailable", 0)
    assert second_miss(SimpleNamespace(stats=Stats("degraded", {}))) == ("pool_unavailable", 0)
