"""Keeping, pinning and explaining the prefixes of a model that can resume only at a snapshot."""

import pytest

from kvrelay import LLM, SamplingParams
from kvrelay.core.request import CachedTokens, CacheMiss
from tests.support.engines import BLOCK
from tests.support.models import random_prompt, reference_tokens
from tests.support.small_pools import hit, keeping, pass_traffic, prompt_of


@pytest.fixture
def lfm2(tiny_model):
    """Its snapshots are small enough for a small pool."""
    return tiny_model("lfm2")


def overflow(engine):
    pass_traffic(engine, times=6)


def test_a_head_that_is_to_be_kept_is_a_hit_from_its_second_use(small_pool, lfm2, start_engine):
    engine, head = start_engine(lfm2, **small_pool()), random_prompt(4 * BLOCK)
    engine.generate(head + random_prompt(50, seed=1), max_tokens=1, **keeping(blocks=4))
    overflow(engine)
    assert hit(engine, lfm2, head + random_prompt(50, seed=2)) == CachedTokens(pool=4 * BLOCK)


def test_a_kept_prompt_keeps_the_snapshot_that_another_request_saved(small_pool, lfm2, start_engine):
    engine, kept, plain = start_engine(lfm2, **small_pool()), prompt_of(8, 0), prompt_of(8, 1)
    engine.generate_all([kept, plain], max_tokens=1)
    engine.generate(kept, max_tokens=1, **keeping())
    overflow(engine)
    assert [hit(engine, lfm2, prompt).pool for prompt in (kept, plain)] == [7 * BLOCK, 0]


def test_a_pinned_turn_serves_a_next_one_with_or_without_its_reply(small_pool, lfm2, start_engine):
    engine, prompt = start_engine(lfm2, **small_pool()), random_prompt(4 * BLOCK + 10)
    turn = prompt + engine.generate(prompt, max_tokens=3 * BLOCK).tokens
    assert engine.steer("pin", turn).count == 7 * BLOCK
    overflow(engine)
    assert [hit(engine, lfm2, each + random_prompt(9)).pool for each in (turn, prompt)] == [7 * BLOCK, 4 * BLOCK]


def test_a_lookup_foretells_the_hit_and_asks_in_full_only_about_snapshots_that_exist(
    tiny_model, start_engine, tmp_path, monkeypatch
):
    model, prompt, asked = tiny_model("qwen3_5_text"), random_prompt(20 * BLOCK + 10), []
    engine = start_engine(model, pool=tmp_path)
    client, spec = engine.worker.client, engine.worker.context.spec
    engine.generate(prompt, max_tokens=1)
    engine.engine.reset_cache()
    locate = client.locate
    monkeypatch.setattr(client, "locate", lambda keys, timeout: asked.extend(keys) or locate(keys, timeout))

    assert engine.steer("lookup", prompt).cached == CachedTokens(pool=20 * BLOCK)
    assert len(asked) <= 20 * (len(spec.attention_groups) + 1) + len(spec.state_groups) < 20 * len(spec.groups)
    assert engine.steer("lookup", prompt[:-BLOCK]).cached == CachedTokens()
    assert hit(engine, model, prompt) == CachedTokens(pool=20 * BLOCK)


def test_a_hit_that_lacks_only_a_snapshot_is_not_blamed_on_eviction(lfm2):
    greedy, document = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True), random_prompt(200)
    prompts = [document + random_prompt(60, seed) for seed in (1, 2, 3, 3)]
    with LLM(lfm2, device="cpu", kv_cache_config={"max_tokens": 2048}) as llm:
        replies = [llm.generate(prompt, greedy, explain_cache=True) for prompt in prompts]

    assert [reply.token_ids for reply in replies] == [reference_tokens(lfm2, prompt, 4) for prompt in prompts]
    assert [(reply.cached_tokens, reply.cache_miss) for reply in replies] == [
        (0, CacheMiss("new_prompt", 0)),
        (0, CacheMiss("no_snapshot", 0)),
        (192, CacheMiss("diverged", 200)),
        (224, None),
    ]
