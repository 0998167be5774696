import pytest

from tests.engines.vllm.engines import BLOCK, assert_right, whole_blocks
from tests.support.models import random_prompt


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_one_engine_replays_what_another_computed(model, model_type, folder, start_vllm):
    path, prompt = model(model_type), random_prompt(300)
    a, b = start_vllm(path, folder, max_num_batched_tokens=100), start_vllm(path, folder)
    cold = a.generate(prompt, max_tokens=40)
    assert_right(cold, path, prompt, cached=0)
    assert_right(b.generate(prompt), path, prompt, cached=whole_blocks(prompt))
    pages = 9 + 2 * (model_type == "gemma2")  # a window of 48 tokens needs only its last two
    assert b.pool_metric("pages_loaded") == pages

    follow_up = prompt + cold.tokens + random_prompt(50, seed=1)  # its head is local now, and the reply is pooled
    assert_right(b.generate(follow_up), path, follow_up, cached=10 * BLOCK)

    b.forget()
    exact = prompt[: 4 * BLOCK]  # all of it is pooled, but its last token has to be computed
    assert_right(b.generate(exact), path, exact, cached=3 * BLOCK)
