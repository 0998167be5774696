"""Loads that arrive layer by layer, while the request's first step runs."""

import threading
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from kvrelay.connector import CacheSpec, LayerGroup
from kvrelay.core.request import CachedTokens
from kvrelay.engine.runtime import build
from kvrelay.pool.layerwise import plan_stages
from kvrelay.pool.transfer.devices import pool_device
from kvrelay.system.sizes import KIB
from tests.support.drafts import eagle3, save_eagle3_head
from tests.support.engines import BLOCK
from tests.support.mapped import overwrite, store_in_place
from tests.support.models import random_prompt, reference_tokens, save_tiny_model

BLOCKS = 10
PROMPT = random_prompt(BLOCKS * BLOCK + 3)
BY_LAYER = "pool_pages_loaded_by_layer_total"
LAYERS = 5
on_a_folder = pytest.mark.parametrize("mapped_pool", ["folder"], indirect=True)
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    """Of four stages, one of which has two layers."""
    return cache(lambda kind="llama": save_tiny_model(tmp_path_factory.mktemp(kind), kind, num_hidden_layers=LAYERS))


@pytest.fixture
def start(start_engine, mapped_pool):
    def start(model, pool=None, **settings):
        settings = {"max_batch_size": 4, "max_num_tokens": 2048, **settings}
        return start_engine(model, **mapped_pool(layerwise_load=True, **pool or {}), **settings)

    return start


def hit(engine, model, prompt=PROMPT):
    """Gives the blocks that came from the pool, into a cache that had nothing of them."""
    engine.engine.reset_cache()
    engine.pages[:-1].fill_(255)
    engine.pages[0, 0].item()  # waits for the device
    answer = engine.generate(prompt, max_tokens=4)
    assert answer.tokens == reference_tokens(model, prompt, 4)
    assert answer.cached == CachedTokens(pool=answer.cached.pool)
    assert engine.metric("pages_in_use") == 0
    return answer.cached.pool // BLOCK


def before_stage(engine, stage, action):
    """Once, just before that stage's copies are queued."""
    mover, stages = engine.worker._mover, iter(range(100))
    queue = mover.queue_pieces

    def interrupted(*pieces):
        if next(stages) == stage:
            del mover.queue_pieces
            action()
        return queue(*pieces)

    mover.queue_pieces = interrupted


def hold_the_verdict(engine):
    """That of the next load, until the event is set."""
    mover, may_check = engine.worker._mover, threading.Event()

    def load_late(*arguments):
        del mover.load
        may_check.wait(60)
        return mover.load(*arguments)

    mover.load = load_late
    return may_check


@pytest.mark.parametrize(
    ("block", "layers", "stages"), [(32, 36, (0, 4, 11, 18, 25, 32)), (8, 36, (0, 16, 20)), (4, 36, ()), (256, 1, ())]
)
def test_stages_are_short_at_both_ends_and_have_no_small_pieces(block, layers, stages):
    spec = CacheSpec((LayerGroup(tuple(range(layers))),), block, 8, 128, "bfloat16")
    assert plan_stages(spec, 64 * KIB) == stages
    assert plan_stages(spec.with_state(1)) == ()


@on_each_device
def test_a_lone_hit_of_any_length_is_loaded_by_layer(deep_model, start, device):
    """On a GPU these are a graph for one token, two for short prefills, and a step that has none."""
    model = deep_model()
    engine = start(model, device=device)
    store_in_place(engine, PROMPT)
    for count, new_tokens in enumerate((1, 5, 200, 1100), 1):
        assert hit(engine, model, PROMPT[: BLOCKS * BLOCK] + random_prompt(new_tokens, new_tokens)) == BLOCKS
        assert engine.metric(BY_LAYER) == count * BLOCKS


@on_a_folder
@pytest.mark.parametrize("model_type", ["gemma3_text", "gemma4_text", "deepseek_v3"])
def test_each_byte_of_any_kind_of_page_is_copied_once(tiny_model, start, model_type):
    model = tiny_model(model_type)
    engine, sizes = start(model, max_num_tokens=64), []
    store_in_place(engine, PROMPT)
    queue = engine.worker._mover.queue_pieces
    engine.worker._mover.queue_pieces = lambda *pieces: sizes.append(pieces[2]) or queue(*pieces)

    assert hit(engine, model, PROMPT + random_prompt(100, 1)) == BLOCKS

    assert len(sizes) > 1
    assert np.concatenate(sizes).sum() == engine.metric(BY_LAYER) * engine.worker.context.spec.page_bytes


@on_a_folder
@on_each_device
@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_a_page_that_turns_to_nan_at_any_stage_is_computed_and_stored_again(deep_model, start, model_type, device):
    model = deep_model(model_type)
    engine = start(model, device=device, overlap=True)
    size = engine.worker.context.spec.kv_bytes
    for stage, block in enumerate((0, 3, 6, BLOCKS - 1)):
        address = store_in_place(engine, PROMPT)[block]
        before_stage(engine, stage, lambda address=address: overwrite(address, size))
        assert hit(engine, model) == block
        assert engine.metric("pool_pages_rejected_total") == stage + 1
    store_in_place(engine, PROMPT)
    assert hit(engine, model) == BLOCKS


@on_a_folder
def test_a_copy_that_fails_costs_the_hit_and_not_the_stored_pages(deep_model, start):
    model = deep_model()
    engine = start(model)
    store_in_place(engine, PROMPT)
    before_stage(engine, 2, lambda: 1 / 0)
    assert [hit(engine, model) for _ in range(2)] == [0, BLOCKS]
    assert engine.metric("pool_pages_rejected_total") == 0


@on_a_folder
def test_a_draft_heads_layer_is_waited_for_and_survives_nan(llama, start, tmp_path):
    engine = start(llama, speculative_config=eagle3(save_eagle3_head(tmp_path, llama, [PROMPT], epochs=1)))
    cold = engine.generate(PROMPT, max_tokens=4)
    address = store_in_place(engine, PROMPT)[4]
    assert (hit(engine, llama), engine.metric(BY_LAYER)) == (BLOCKS, BLOCKS)
    assert engine.answers[max(engine.answers)].drafts == cold.drafts
    before_stage(engine, 0, lambda: overwrite(address, engine.worker.context.spec.kv_bytes))
    assert hit(engine, llama) == 4


@on_a_folder
def test_a_hit_on_kv_in_fp8_answers_as_a_cold_prompt_does(deep_model, start):
    engine = start(deep_model(), cache={"dtype": "fp8"})
    cold = engine.generate(PROMPT)
    store_in_place(engine, PROMPT)
    engine.pages[:-1].fill_(255)
    answer = engine.generate(PROMPT)
    assert (answer.tokens, answer.cached) == (cold.tokens, CachedTokens(pool=BLOCKS * BLOCK))
    assert engine.metric(BY_LAYER) == BLOCKS


@on_a_folder
def test_a_hit_beside_another_request_is_parked(llama, start):
    engine = start(llama)
    store_in_place(engine, PROMPT)
    stream = engine.admit(engine.submit(random_prompt(5), max_tokens=4000))
    answer = engine.submit(PROMPT)
    engine.finish(answer)
    assert not stream.is_done
    assert (answer.tokens, answer.cached) == (reference_tokens(llama, PROMPT), CachedTokens(pool=BLOCKS * BLOCK))
    assert engine.metric(BY_LAYER) == 0


@on_a_folder
@pytest.mark.parametrize("is_aborted", [False, True])
def test_others_run_and_are_preempted_while_a_verdict_is_late(llama, start, is_aborted, monkeypatch):
    engine = start(llama, cache={"max_tokens": (BLOCKS + 6) * BLOCK})
    store_in_place(engine, PROMPT)
    may_check, wait_for_save = hold_the_verdict(engine), engine.worker.wait_for_save

    def wait_briefly():
        with monkeypatch.context() as patch:
            patch.setattr(engine.worker.client, "timeout", 0.01 if engine.worker._in_step else 30)
            wait_for_save()

    engine.worker.wait_for_save = wait_briefly
    answer = engine.admit(engine.submit(PROMPT))
    if is_aborted:
        engine.engine.abort(answer.id)
    prompts = [random_prompt(BLOCK - 1, seed) for seed in (1, 2)]
    others = [engine.submit(prompt, max_tokens=3 * BLOCK) for prompt in prompts]
    engine.finish(*others)
    assert [other.tokens for other in others] == [reference_tokens(llama, prompt, 3 * BLOCK) for prompt in prompts]
    assert engine.metric("preemptions_total") > 0
    assert answer.tokens == []
    assert engine.steer("lookup", PROMPT).cached.device == 0

    may_check.set()
    engine.drain()

    assert answer.tokens == ([] if is_aborted else reference_tokens(llama, PROMPT))
    assert is_aborted or answer.cached == CachedTokens(pool=BLOCKS * BLOCK)
    assert (engine.metric(BY_LAYER), engine.metric("pages_in_use")) == (BLOCKS, 0)


@on_a_folder
def test_by_default_a_device_that_copies_pieces_fast_loads_by_layer(llama, start_engine, mapped_pool, monkeypatch):
    monkeypatch.setattr(build, "pool_device", lambda device: replace(pool_device(device), least_piece_bytes=1))
    engine = start_engine(llama, **mapped_pool())
    store_in_place(engine, PROMPT)
    assert (hit(engine, llama), engine.metric(BY_LAYER)) == (BLOCKS, BLOCKS)


def test_by_default_a_cpu_loads_whole_pages(llama, start_engine, mapped_pool):
    engine = start_engine(llama, **mapped_pool())
    store_in_place(engine, PROMPT)
    assert (hit(engine, llama), engine.metric(BY_LAYER)) == (BLOCKS, 0)
