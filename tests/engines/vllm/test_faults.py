"""The pool can cost time, but never an answer. vLLM's settings are its defaults, under which a bad load is an error."""

import pytest

from tests.engines.vllm.engines import BLOCK, assert_right, damage, whole_blocks
from tests.support.models import random_prompt
from tests.support.mooncake import Owner
from tests.support.waiting import eventually

PROMPT = random_prompt(200)


@pytest.mark.parametrize(("model_type", "cached"), [("llama", 5 * BLOCK), ("gemma2", 0), ("mistral", 0)])
def test_a_damaged_page_is_computed_and_replaced(model, model_type, cached, folder, start_vllm):
    """With a window, vLLM cannot keep what came before it."""
    path, engine = model(model_type), start_vllm(model(model_type), folder)
    engine.generate(PROMPT)
    engine.forget()
    damage(folder, engine.keys(PROMPT)[5])
    assert_right(engine.generate(PROMPT), path, PROMPT, cached)
    assert engine.pool_metric("pages_rejected") == 1
    engine.forget()
    assert_right(engine.generate(PROMPT), path, PROMPT, cached=whole_blocks(PROMPT))


@pytest.mark.mooncake
def test_a_frozen_peer_and_a_frozen_master(model, start_master, start_vllm):
    llama, master = model("llama"), start_master()
    peer = Owner(master.pool, "32MiB").wait_ready()
    try:
        pool = {"pool": f"file://{master.pool}", "segment_size": 0, "direct_reads": False, "wait_for_pool": False}
        engine, other = start_vllm(llama, pool | {"load_timeout_ms": 5000}), random_prompt(200, seed=1)
        engine.generate_all([PROMPT, other])
        assert engine.pool_metric("pages_saved") == 12
        engine.forget()

        peer.freeze()
        for answer in engine.generate_all([PROMPT] * 3):
            assert_right(answer, llama, PROMPT)
        assert (engine.pool_metric("pages_loaded"), engine.pool_metric("load_failures")) == (0, 1)
        peer.thaw()

        master.freeze()
        assert_right(engine.generate(other), llama, other, cached=0)
        master.thaw()

        def hits_again():
            engine.forget()
            return engine.generate(other).cached == whole_blocks(other)

        eventually(hits_again, 120)
    finally:
        peer.kill()
