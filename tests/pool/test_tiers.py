"""The host and disk tiers, under a real model."""

import logging
import threading

import pytest

from kvrelay.core.request import CachedTokens
from kvrelay.core.retention import Retention, TokenRangeRetention
from tests.pool.folder.test_serving import PAGE_BYTES
from tests.support.engines import BLOCK, Driver
from tests.support.models import WINDOW, random_prompt, reference_tokens

PROMPTS = [random_prompt(8 * BLOCK + 1, seed) for seed in range(4)]


def tiers(path, host_pages, disk_pages):
    sizes = {"host_cache_size": host_pages * PAGE_BYTES, "disk_cache_size": disk_pages * PAGE_BYTES}
    return {"max_tokens": 9 * BLOCK, "disk_cache_path": path, **sizes}


@pytest.mark.parametrize(("host", "disk", "source"), [(100, 0, "host"), (0, 100, "disk"), (9, 100, "disk")])
def test_an_evicted_prefix_comes_back_from_its_tier(host, disk, source, llama, start_engine, tmp_path):
    engine = start_engine(llama, cache=tiers(tmp_path, host, disk))
    for prompt in PROMPTS:
        engine.generate(prompt, cache_salt="s")

    answer = engine.generate(PROMPTS[0], cache_salt="s")

    assert (answer.tokens, answer.cached) == (reference_tokens(llama, PROMPTS[0]), CachedTokens(**{source: 8 * BLOCK}))
    assert engine.generate(PROMPTS[1]).cached == CachedTokens(), "another salt hits in no tier"
    assert engine.engine.stats().pool == "none"
    assert list(tmp_path.iterdir()) == []


def test_one_hit_can_span_all_three_tiers(llama, start_engine, tmp_path):
    engine = start_engine(llama, cache=tiers(tmp_path, 6, 100))
    engine.generate(PROMPTS[0], max_tokens=1)
    engine.generate(PROMPTS[1][: 5 * BLOCK], max_tokens=1)

    answer = engine.generate(PROMPTS[0])

    assert answer.tokens == reference_tokens(llama, PROMPTS[0])
    assert answer.cached.total == 8 * BLOCK
    assert min(answer.cached.device, answer.cached.host, answer.cached.disk) > 0


def test_priority_holds_in_the_tiers_too(llama, start_engine, tmp_path):
    engine = start_engine(llama, cache=tiers(tmp_path, 12, 0))
    engine.generate(PROMPTS[0], retention=Retention((TokenRangeRetention(priority=90),)))
    for prompt in PROMPTS[1:]:
        engine.generate(prompt)
    assert engine.generate(PROMPTS[0]).cached == CachedTokens(host=8 * BLOCK)


def test_a_reset_empties_the_tiers(llama, start_engine, tmp_path):
    engine = start_engine(llama, cache=tiers(tmp_path, 9, 100))
    for prompt in PROMPTS:
        engine.generate(prompt)
    engine.engine.reset_cache()
    assert [engine.generate(prompt).cached for prompt in PROMPTS] == [CachedTokens()] * 4


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(("model_type", "tier"), [("llama", "host"), ("llama", "disk"), ("gemma3_text", "host")])
@pytest.mark.slow
def test_a_suspended_request_resumes_without_recomputing(model_type, tier, overlap, tiny_model, start_engine, tmp_path):
    model, prompts = tiny_model(model_type), [random_prompt(37 + seed, seed) for seed in range(3)]
    cache = {"max_tokens": 10 * BLOCK, f"{tier}_cache_size": "8MiB", "disk_cache_path": tmp_path}
    engine = start_engine(model, cache=cache, overlap=overlap)
    executor, computed = engine.engine._executor, []
    launch = executor.launch
    executor.launch = lambda plan: computed.extend(len(chunk.tokens) for chunk in plan.chunks) or launch(plan)

    answers = engine.generate_all(prompts, max_tokens=2 * WINDOW)

    assert [answer.tokens for answer in answers] == [reference_tokens(model, prompt, 2 * WINDOW) for prompt in prompts]
    assert [answer.cached for answer in answers] == [CachedTokens()] * 3
    assert min(engine.metric("preemptions_total"), engine.metric("tier_pages_loaded_total")) > 0
    assert sum(computed) == sum(len(prompt) + 2 * WINDOW - 1 for prompt in prompts)


def test_a_page_on_its_way_to_a_tier_is_waited_for(llama, start_engine, tmp_path):
    local = start_engine(llama, cache=tiers(tmp_path, 100, 0))
    engine = Driver(local.engine)  # which steps without waiting for the writes
    engine.generate(PROMPTS[0])
    may_write, write = threading.Event(), local.worker._connection.store.write
    local.worker._connection.store.write = lambda *arguments: may_write.wait(30) and write(*arguments)
    engine.finish(engine.submit(PROMPTS[1]))

    threading.Timer(0.3, may_write.set).start()
    answer = engine.generate(PROMPTS[0])

    assert (answer.tokens, answer.cached) == (reference_tokens(llama, PROMPTS[0]), CachedTokens(host=8 * BLOCK))


def test_a_pool_replaces_the_tiers_and_partial_reuse_and_says_so(llama, start_engine, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "kvrelay"):
        engine = start_engine(llama, pool=tmp_path / "pool", cache=tiers(tmp_path, 100, 100))
    for setting in (
        "host_cache_size is set to 0",
        "disk_cache_size is set to 0",
        "enable_partial_reuse is set to false",
    ):
        assert setting in caplog.text
    for prompt in PROMPTS[:2]:
        engine.generate(prompt)
    assert engine.generate(PROMPTS[0]).cached == CachedTokens(pool=8 * BLOCK)
    assert engine.generate(PROMPTS[0][:40]).cached == CachedTokens(device=32)


def test_a_windowed_hit_loads_fewer_bytes_than_the_prefix_has(pool, gemma, start_engine):
    prompt = random_prompt(6 * WINDOW + 1)
    start_engine(gemma, max_num_tokens=32, **pool).generate(prompt)
    reader = start_engine(gemma, **pool)

    answer = reader.generate(prompt, max_tokens=20)

    assert (answer.tokens, answer.cached) == (reference_tokens(gemma, prompt, 20), CachedTokens(pool=6 * WINDOW))
    assert reader.metric("pool_pages_loaded_total") == (6 * WINDOW + 2 * WINDOW) // BLOCK
    assert reader.metric("pool_bytes_loaded_total") < 6 * WINDOW * reader.ready.kv_bytes_per_token / 2
