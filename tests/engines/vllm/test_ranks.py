from tests.engines.vllm.engines import BLOCK, assert_right, damage, whole_blocks
from tests.engines.vllm.models import save_model
from tests.support.models import random_prompt

TWO_RANKS = {"tensor_parallel_size": 2, "distributed_executor_backend": "mp"}


def test_two_ranks_share_pages_with_one(model, folder, start_vllm):
    llama, there, back = model("llama"), random_prompt(200), random_prompt(200, seed=1)
    two, one = start_vllm(llama, folder, **TWO_RANKS), start_vllm(llama, folder)
    assert_right(two.generate(there), llama, there, cached=0)
    assert two.pool_metric("pages_saved") == 2 * 6
    two.forget()
    assert_right(two.generate(there), llama, there, cached=whole_blocks(there))
    assert_right(one.generate(there), llama, there, cached=whole_blocks(there))
    one.generate(back)
    assert_right(two.generate(back), llama, back, cached=whole_blocks(back))

    two.forget()
    damage(folder, two.keys(there, rank=1)[2])  # what one rank lacks is computed by both
    assert_right(two.generate(there), llama, there, cached=2 * BLOCK)


def test_a_head_that_two_ranks_hold_is_stored_once(folder, start_vllm, tmp_path):
    model, prompt = save_model(tmp_path / "model", num_key_value_heads=1), random_prompt(200)
    two = start_vllm(model, folder, **TWO_RANKS)
    two.generate(prompt)
    two.forget()
    assert_right(two.generate(prompt), model, prompt, cached=6 * BLOCK)
    assert (two.pool_metric("pages_saved"), two.pool_metric("pages_loaded")) == (6, 2 * 6)
