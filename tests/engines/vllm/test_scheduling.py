"""`drain` ends each of these, and asserts that vLLM has all of its blocks back."""

import threading

import pytest

from tests.engines.vllm.engines import BLOCK, assert_right, whole_blocks
from tests.support.models import random_prompt


def test_a_burst_makes_one_load(model, folder, start_vllm):
    llama, document = model("llama"), random_prompt(8 * BLOCK)
    engine, prompts = start_vllm(llama, folder), [document + random_prompt(10, seed) for seed in range(1, 7)]
    engine.generate([*document, 7])
    engine.forget()
    for prompt, answer in zip(prompts, engine.generate_all(prompts), strict=True):
        assert_right(answer, llama, prompt, cached=len(document))
    assert engine.pool_metric("pages_loaded") == 8


@pytest.mark.parametrize(("model_type", "overlaps"), [("llama", False), ("llama", True), ("gemma2", True)])
def test_preempted_requests_come_back_from_the_pool(model, model_type, overlaps, folder, start_vllm):
    path, prompts = model(model_type), [random_prompt(70, seed) for seed in range(4)]
    limits = {"max_model_len": 256, "num_gpu_blocks_override": {"llama": 16, "gemma2": 28}[model_type]}
    engine = start_vllm(path, folder, async_scheduling=overlaps, **limits)
    assert engine.run(lambda driver: driver.scheduler.defer_block_free) == overlaps
    for prompt, answer in zip(prompts, engine.generate_all(prompts, max_tokens=120), strict=True):
        assert_right(answer, path, prompt, cached=0)
    assert engine.metric("num_preemptions") > 0
    assert engine.pool_metric("pages_loaded") > 0
    assert engine.pool_metric("load_failures") == 0


def abort_during(call, prompt, others):
    """Holds one call of the store while its request is aborted, and while others use all blocks that they can get."""

    def scenario(driver):
        store, entered, gate = driver.store, threading.Event(), threading.Event()
        real = getattr(store, call)

        def held(*arguments):
            if not entered.is_set():
                entered.set()
                gate.wait(300)
            return real(*arguments)

        setattr(store, call, held)
        name = driver.submit(prompt, max_tokens=50)
        driver.step_until(entered.is_set)
        driver.engine.abort_request([name])
        answers = driver.finish([driver.submit(each) for each in others[:-1]])
        last = driver.submit(others[-1], max_tokens=30)
        gate.set()
        answers += driver.finish([last])
        driver.drain()
        return answers

    return scenario


def test_aborts_during_a_save_and_during_a_load(model, folder, start_vllm):
    llama, prompt = model("llama"), random_prompt(200)
    engine = start_vllm(llama, folder | {"load_timeout_ms": 300_000}, max_model_len=256, num_gpu_blocks_override=15)
    for call, seeds in [("write", range(1, 5)), ("locate", range(5, 9))]:
        others = [random_prompt(150, seed) for seed in seeds]
        for other, answer in zip(others, engine.run(abort_during(call, prompt, others)), strict=True):
            assert_right(answer, llama, other, cached=0)
        engine.forget()
    assert_right(engine.generate(prompt), llama, prompt, cached=whole_blocks(prompt))


def test_roles(model, folder, start_vllm):
    llama, ours, theirs = model("llama"), random_prompt(100), random_prompt(100, seed=1)
    producer = start_vllm(llama, folder, kv_role="kv_producer")
    consumer = start_vllm(llama, folder | {"async_load": False}, kv_role="kv_consumer", enable_prefix_caching=False)
    for _ in range(2):
        assert consumer.generate(theirs).cached == 0
        assert producer.generate(ours).cached == 0
        producer.forget()
    assert_right(consumer.generate(ours), llama, ours, cached=whole_blocks(ours))


def test_guesses_from_ngrams_never_reach_the_pool(model, folder, start_vllm):
    llama, prompt = model("llama"), random_prompt(20) * 5
    drafts = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
    guessing, plain = start_vllm(llama, folder, speculative_config=drafts), start_vllm(llama, folder)
    follow_up = prompt + guessing.generate(prompt, max_tokens=110).tokens
    assert guessing.metric("spec_decode_num_draft_tokens") > guessing.metric("spec_decode_num_accepted_tokens")
    assert_right(plain.generate(follow_up), llama, follow_up, cached=whole_blocks(follow_up))
