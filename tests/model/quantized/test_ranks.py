"""Quantized models on several ranks."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kvrelay.core.request import CachedTokens
from kvrelay.errors import ConfigError
from kvrelay.model import sharding
from kvrelay.model.load import load_module
from tests.model.test_sharding import ThreadGroup
from tests.support.adapters import peft_tokens, save_adapter
from tests.support.models import random_prompt
from tests.support.parity import check_shared
from tests.support.quantized import save_quantized

PROMPT = random_prompt(40)
BIASED = {"attention_bias": True, "mlp_bias": True}


def load(model):
    return load_module(model.folder, "float32", torch.device("cpu"), "auto", "eager")


@pytest.mark.parametrize(
    ("name", "model_type", "changes", "whole_experts"),
    [
        ("fp8-block", "llama", BIASED | {"intermediate_size": 128}, False),
        ("compressed-weights", "llama", {}, False),
        ("modelopt", "phi3", {}, False),
        ("awq", "llama", BIASED, False),
        ("gptq-reordered", "phi3", {}, False),
        ("compressed-zeros", "glm4_moe", {}, False),
        ("fp8-block", "qwen3_moe", {}, False),
        ("gptq", "mixtral", {}, True),
        ("mxfp4", "gpt_oss", {}, False),
        ("mxfp4", "gpt_oss", {}, True),
    ],
)
def test_two_halves_give_the_logits_of_the_reference(name, model_type, changes, whole_experts, tmp_path):
    model, ids = save_quantized(tmp_path, name, model_type, **changes), torch.tensor([PROMPT[:12]])
    halves, table, barrier = [load(model), load(model)], [None] * 2, threading.Barrier(2)
    for rank, half in enumerate(halves):
        sharding.shard_layers(half.model.layers, ThreadGroup(rank, table, barrier), whole_experts=whole_experts)
    with ThreadPoolExecutor(2) as threads:
        for logits in threads.map(lambda half: half(ids, use_cache=False).logits, halves):
            torch.testing.assert_close(logits, model.reference(ids).logits, atol=2e-3, rtol=0)


@pytest.mark.parametrize(("name", "model_type"), [("awq", "llama"), ("mxfp4", "gpt_oss")])
def test_a_rank_keeps_only_its_share(name, model_type, tmp_path):
    mlp = (layer := load(save_quantized(tmp_path, name, model_type, intermediate_size=256)).model.layers[0]).mlp
    whole = sum(each.nbytes for each in mlp.parameters())
    sharding.cut_mlps([layer], ThreadGroup(1, [None] * 2, None))
    assert sum(each.nbytes for each in mlp.parameters()) < 0.52 * whole


def test_a_cut_inside_a_block_of_rounded_inputs_is_refused(tmp_path):
    layers = load(save_quantized(tmp_path, "fp8-block")).model.layers
    for rank in range(2):
        with pytest.raises(ConfigError, match=r"96 inputs inside its FP8 blocks of 32; use one that divides 3"):
            sharding.cut_mlps([layers[rank]], ThreadGroup(rank, [None] * 2, None))


def test_two_ranks_equal_the_reference_and_share_pages_with_one(start_engine, tmp_path):
    model = save_quantized(tmp_path, "fp8-block", "qwen3_moe")
    two, one = (start_engine(model.folder, pool=tmp_path / "pool", tensor_parallel_size=size) for size in (2, 1))
    check_shared(two, one, [PROMPT], model.tokens)


def test_an_adapter_under_attention_dp_equals_peft(start_engine, tmp_path):
    model = save_quantized(tmp_path, "awq")
    adapter = save_adapter(tmp_path / "adapter", model.meant)
    engine = start_engine(model.folder, tensor_parallel_size=2, enable_attention_dp=True, lora_adapters={"x": adapter})
    assert engine.generate(PROMPT, adapter="x").tokens == peft_tokens(model.meant, adapter, PROMPT)


def test_with_a_scale_for_each_token_other_sizes_share_no_pages(start_engine, tmp_path):
    model = save_quantized(tmp_path, "compressed-channel")
    two, one = (start_engine(model.folder, pool=tmp_path / "pool", tensor_parallel_size=size) for size in (2, 1))
    cold, other = two.generate(PROMPT), one.generate(PROMPT)
    two.engine.reset_cache()
    hit = two.generate(PROMPT)
    assert (other.cached, hit.cached, hit.tokens) == (CachedTokens(), CachedTokens(pool=32), cold.tokens)
