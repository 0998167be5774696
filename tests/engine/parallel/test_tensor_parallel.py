"""Rank 0 is in the test's process, and rank 1 is a process of its own."""

import asyncio
from itertools import count

import pytest

from kvrelay.core.request import CachedTokens
from kvrelay.core.tickets import SECRET_VARIABLE
from kvrelay.errors import ConfigError
from kvrelay.pool.stores.folder.admin import FolderAdmin
from tests.support.adapters import peft_tokens, save_adapter
from tests.support.engines import BLOCK, whole_blocks
from tests.support.models import WINDOW, random_prompt, reference_tokens
from tests.support.pages import stored_page


def prompts_of(seed):
    return [random_prompt(length, seed + length) for length in (1, 30, 4 * WINDOW + 5)]


def check(engine, model, prompts, *, hits):
    answers = engine.generate_all(prompts, max_tokens=12)
    assert [answer.tokens for answer in answers] == [reference_tokens(model, prompt, 12) for prompt in prompts]
    assert [answer.cached for answer in answers] == [CachedTokens(pool=hits * whole_blocks(each)) for each in prompts]


@pytest.mark.parametrize(
    ("model_type", "pool"),
    [
        pytest.param("llama", "mooncake", marks=pytest.mark.mooncake),
        ("qwen3_moe", "folder"),
        ("gemma3_text", "folder"),
    ],
    indirect=["pool"],
)
def test_two_ranks_equal_transformers_and_share_pages_with_one(model_type, pool, tiny_model, start_engine):
    model = tiny_model(model_type)
    two = start_engine(model, tensor_parallel_size=2, max_num_tokens=37, overlap=True, **pool)
    one = start_engine(model, **pool)
    assert two.ready.kv_bytes_per_token * 2 == one.ready.kv_bytes_per_token
    assert two.ready.weight_bytes < 0.52 * one.ready.weight_bytes

    check(two, model, prompts_of(0), hits=False)
    two.engine.reset_cache()
    check(two, model, prompts_of(0), hits=True)
    check(one, model, prompts_of(0), hits=True)

    check(one, model, prompts_of(1000), hits=False)
    check(two, model, prompts_of(1000), hits=True)
    assert two.metric("pages_in_use") == two.metric("pool_pages_rejected_total") == 0


@pytest.mark.slow
@pytest.mark.mooncake
def test_more_ranks_than_kv_heads_store_each_head_once(llama, start_engine, tmp_path, monkeypatch):
    monkeypatch.setenv(SECRET_VARIABLE, "0123456789abcdef")
    adapter = save_adapter(tmp_path / "x", llama)
    settings = {"pool": tmp_path / "pool", "cache_transceiver_config": {}, "lora_adapters": {"x": adapter}}
    four, one = (start_engine(llama, tensor_parallel_size=size, **settings) for size in (4, 1))

    check(four, llama, prompts_of(0), hits=False)
    stored = FolderAdmin(tmp_path / "pool").status()
    assert len(stored.models) == 2 and stored.pages == four.metric("pool_pages_saved_total") == 2 * (2 + 13)
    four.engine.reset_cache()
    check(four, llama, prompts_of(0), hits=True)
    check(one, llama, prompts_of(0), hits=True)
    check(one, llama, prompts_of(1000), hits=False)
    check(four, llama, prompts_of(1000), hits=True)

    for seed, (context, generation) in enumerate([(four, one), (one, four)]):
        prompt, before = random_prompt(150, seed), generation.metric("prompt_tokens_computed_total")
        context.finish(prefill := context.submit(prompt, hands_off=True, adapter="x"))
        answer = generation.generate(prompt, ticket=prefill.ticket, adapter="x")
        assert answer.tokens == peft_tokens(llama, adapter, prompt)
        assert generation.metric("prompt_tokens_computed_total") - before == 6
        assert generation.metric("handoff_pages_received_total") and not generation.metric("handoff_failures_total")


def test_the_model_takes_over_the_head_of_a_load_that_stalls_on_one_rank(llama, start_engine, tmp_path):
    store = {"wait_for_pool": False, "transfer_batch_size": 1}
    pool = {"kv_connector_config": {"folder_store": store}, "pool": tmp_path}
    engine, prompt = start_engine(llama, tensor_parallel_size=2, **pool), random_prompt(20 * BLOCK + 1)
    engine.generate(prompt)
    engine.engine.reset_cache()
    engine.engine._scheduler.estimator.seconds_for = lambda positions: len(positions) / 100  # worth loading the rest
    client = engine.worker._local.client
    locate, read, reads = client.locate, client.read, count()

    async def locate_far_away(*arguments):
        return [location._replace(address=None) for location in await locate(*arguments)]

    async def read_only_the_tail(*arguments):
        await asyncio.sleep(0 if next(reads) < 15 else 3600)
        return await read(*arguments)

    client.locate, client.read = locate_far_away, read_only_the_tail
    answer = engine.generate(prompt)

    assert (answer.tokens, answer.cached) == (reference_tokens(llama, prompt), CachedTokens(pool=answer.cached.pool))
    assert 0 < answer.cached.pool <= 15 * BLOCK  # on a busy machine the model also wins blocks that would have come
    assert engine.metric("pages_in_use") == engine.metric("pool_load_failures_total") == 0


def test_a_page_that_one_rank_loses_is_recomputed_by_all(llama, start_engine, tmp_path):
    engine, prompt = start_engine(llama, tensor_parallel_size=2, pool=tmp_path), random_prompt(100)
    expected = reference_tokens(llama, prompt)
    sampled = engine.generate(prompt, temperature=1, seed=5, logprobs=2, prompt_logprobs=0)
    alone = start_engine(llama).generate(prompt, temperature=1, seed=5, logprobs=2, prompt_logprobs=0)
    assert sampled.tokens == alone.tokens
    assert sampled.prompt_logprobs[-1].chosen == pytest.approx(alone.prompt_logprobs[-1].chosen, abs=1e-3)

    page = stored_page(tmp_path, engine, prompt, block=3, rank=1)
    page.write_bytes(page.read_bytes()[::-1])
    engine.engine.reset_cache()
    spoilt = engine.generate(prompt)
    engine.engine.reset_cache()
    mended = engine.generate(prompt)

    assert (spoilt.tokens, spoilt.cached) == (expected, CachedTokens(pool=3 * BLOCK))
    assert (mended.tokens, mended.cached) == (expected, CachedTokens(pool=96))
    assert engine.metric("pool_pages_rejected_total") == 1


def file_connector(folder):
    return {
        "connector_module": "file_connector",
        "connector_scheduler_class": "FileScheduler",
        "connector_worker_class": "FileWorker",
        "connector_options": {"folder": str(folder)},
    }


def test_a_connector_that_knows_nothing_of_ranks_works_on_two(llama, start_engine, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend("examples")
    monkeypatch.setenv("PYTHONPATH", "examples", prepend=":")
    engine = start_engine(llama, tensor_parallel_size=2, kv_connector_config=file_connector(tmp_path))
    check(engine, llama, prompts_of(0), hits=False)
    engine.engine.reset_cache()
    check(engine, llama, prompts_of(0), hits=True)


def test_a_rank_that_cannot_start_has_its_reason_told(llama, start_engine, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend("examples")  # for rank 0 alone, as if the other's host lacked the module
    with pytest.raises(ConfigError, match="rank 1: cannot import connector_module 'file_connector'"):
        start_engine(llama, tensor_parallel_size=2, kv_connector_config=file_connector(tmp_path))
