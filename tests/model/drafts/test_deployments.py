"""Speculation on several ranks, across a hand-off, and beside adapters and images."""

import json
from dataclasses import replace

import pytest

from kvrelay.core.request import CachedTokens
from kvrelay.core.tickets import SECRET_VARIABLE
from kvrelay.frontend.images.prompter import load_image_prompter
from tests.model.drafts.checkpoints import read_config
from tests.model.drafts.checks import assert_drafts_are_right, assert_right, counts
from tests.model.drafts.references import PlainEagle3
from tests.support.adapters import peft_model, peft_tokens, save_adapter
from tests.support.drafts import KNOWN_PROMPTS, eagle3
from tests.support.engines import whole_blocks
from tests.support.images import picture, save_tiny_vlm, template_ids

pytestmark = pytest.mark.slow

PROMPTS = KNOWN_PROMPTS[-2:]


@pytest.mark.parametrize("pair", ["llama", "glm4_moe"], indirect=True)
def test_two_ranks_draft_as_one_and_share_its_pages(pair, start_engine, tmp_path):
    two, one = (
        start_engine(
            pair.model, speculative_config=pair.config, pool=tmp_path, tensor_parallel_size=size, overlap=size > 1
        )
        for size in (2, 1)
    )
    for prompt, writer, reader in ((PROMPTS[0], two, one), (PROMPTS[1], one, two)):
        cold, hit = (engine.generate(prompt, max_tokens=12) for engine in (writer, reader))

        assert hit.cached == CachedTokens(pool=whole_blocks(prompt))
        assert (hit.tokens, hit.drafts) == (cold.tokens, cold.drafts)
        assert_right(pair, prompt, hit)


def test_attention_dp_owners_draft_as_one_rank_does(dense, start_engine, tmp_path):
    settings = {"speculative_config": dense.config, "pool": tmp_path}
    two = start_engine(dense.model, **settings, tensor_parallel_size=2, enable_attention_dp=True, overlap=True)
    one = start_engine(dense.model, **settings)
    cold, hits = (engine.generate_all(PROMPTS, max_tokens=24) for engine in (two, one))

    assert 0 < two.own_metric("draft_tokens_accepted_total") < two.metric("draft_tokens_accepted_total")
    assert counts(two) == counts(one)
    for prompt, first, hit in zip(PROMPTS, cold, hits, strict=True):
        assert (first.tokens, hit.cached) == (hit.tokens, CachedTokens(pool=whole_blocks(prompt)))
        assert_right(dense, prompt, hit)

    cold, hit = (engine.generate(KNOWN_PROMPTS[3], max_tokens=24) for engine in (one, two))
    assert hit.cached == CachedTokens(pool=whole_blocks(KNOWN_PROMPTS[3])) != CachedTokens()
    assert hit.tokens == cold.tokens
    assert counts(two) == counts(one)


@pytest.mark.mooncake
def test_a_hand_off_carries_the_heads_kv(pair, start_engine, monkeypatch):
    monkeypatch.setenv(SECRET_VARIABLE, "0123456789abcdef")
    settings = {"speculative_config": pair.config, "cache_transceiver_config": {"backend": "MOONCAKE"}}
    context, generation = (start_engine(pair.model, **settings) for _ in range(2))
    for prompt in KNOWN_PROMPTS[2:5]:
        before, prefill = generation.metric("prompt_tokens_computed_total"), context.submit(prompt, hands_off=True)
        context.finish(prefill)
        answer = generation.generate(prompt, ticket=prefill.ticket)

        assert generation.metric("prompt_tokens_computed_total") - before == len(prompt) - whole_blocks(prompt)
        assert_right(pair, prompt, answer)


def test_a_request_with_an_adapter_drafts_from_the_adapted_model(dense, start_engine, tmp_path):
    adapter, prompt = save_adapter(tmp_path, dense.model), PROMPTS[0]
    engine = start_engine(dense.model, speculative_config=dense.config, lora_adapters={"x": adapter})
    base, adapted = engine.submit(prompt), engine.submit(prompt, adapter="x")
    engine.finish(base, adapted)

    reference = PlainEagle3(dense.model, dense.head)
    reference.target = peft_model(dense.model, adapter).get_base_model()
    assert_right(dense, prompt, base)
    assert adapted.tokens == peft_tokens(dense.model, adapter, prompt) != base.tokens
    assert_drafts_are_right(replace(dense, reference=reference), prompt, adapted)


def test_a_hit_that_covers_an_image_drafts_as_the_cold_run_did(dense, start_engine, tmp_path):
    (model := tmp_path / "model").mkdir()
    text = read_config(save_tiny_vlm(model))["text_config"]
    head = read_config(dense.head) | {key: text[key] for key in ("hidden_size", "vocab_size")}
    (tmp_path / "config.json").write_text(json.dumps(head))
    prompt, images = load_image_prompter(model, ()).expand(template_ids([picture(), " What is it?" * 8]), [picture()])

    settings = {"load_format": "dummy", "pool": tmp_path / "pool", "max_num_tokens": 23}
    plain, cold, hit = (
        start_engine(model, speculative_config=config, **settings).generate(prompt, images=images)
        for config in (None, eagle3(tmp_path), eagle3(tmp_path))
    )
    assert (cold.cached, hit.cached) == (CachedTokens(), CachedTokens(pool=whole_blocks(prompt)))
    assert plain.tokens == cold.tokens == hit.tokens
    assert hit.drafts == cold.drafts != []
