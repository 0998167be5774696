"""The parity test that admits an architecture to `SHARED_ARCHITECTURES`: a page means the same in both engines."""

import pytest

from kvrelay.vllm.parity import SHARED_ARCHITECTURES, SHARED_ROPE_TYPES
from tests.engines.vllm.engines import BLOCK, Answer, assert_right, whole_blocks
from tests.engines.vllm.models import save_model
from tests.support.models import random_prompt

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
SHARED = {
    "llama": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 1e4, **LLAMA3}}),
    # With heads of 80 values, vLLM's CPU attention takes its other kernel.
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}, "head_dim": 80}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "mistral": ("mistral", {}),
    "phi3": ("phi3", {}),
    "gemma2": ("gemma2", {}),
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1024}
GEMMA3 = {"num_hidden_layers": 7, "layer_types": ["sliding_attention"] * 5 + ["full_attention"] * 2}
"""In vLLM its groups are interleaved, and one is padded."""
NOT_SHARED = {"yarn": ("llama", {"rope_parameters": YARN}), "gemma3_text": ("gemma3_text", GEMMA3)}


def ask_kvrelay(engine, prompt):
    answer = engine.generate(prompt, max_tokens=6, logprobs=0)
    return Answer(answer.tokens, [each.chosen for each in answer.logprobs], answer.cached.pool)


@pytest.mark.parametrize("case", SHARED)
def test_each_engine_replays_the_other(case, folder, start_vllm, start_engine, tmp_path):
    model = save_model(tmp_path / "model", SHARED[case][0], **SHARED[case][1])
    vllm, kvrelay = start_vllm(model, folder), start_engine(model, cache={"tokens_per_block": BLOCK}, **folder)
    there, back = random_prompt(200), random_prompt(200, seed=1)
    assert_right(vllm.generate(there), model, there, cached=0)
    assert_right(ask_kvrelay(kvrelay, there), model, there, cached=whole_blocks(there))
    assert_right(ask_kvrelay(kvrelay, back), model, back, cached=0)
    assert_right(vllm.generate(back), model, back, cached=whole_blocks(back))


def test_all_on_the_list_are_tested():
    assert {model_type for model_type, _ in SHARED.values()} == set(SHARED_ARCHITECTURES)
    ropes = {changes.get("rope_parameters", {"rope_type": "default"})["rope_type"] for _, changes in SHARED.values()}
    assert ropes == set(SHARED_ROPE_TYPES)


@pytest.mark.parametrize("case", NOT_SHARED)
def test_any_other_model_has_pages_for_each_engine(case, folder, start_vllm, start_engine, tmp_path):
    model, prompt = save_model(tmp_path / "model", NOT_SHARED[case][0], **NOT_SHARED[case][1]), random_prompt(200)
    vllm, kvrelay = start_vllm(model, folder), start_engine(model, cache={"tokens_per_block": BLOCK}, **folder)
    assert ask_kvrelay(kvrelay, prompt).cached == 0
    assert vllm.generate(prompt).cached == 0
    vllm.forget()
    assert_right(vllm.generate(prompt), model, prompt, cached=whole_blocks(prompt))
