"""The cuts of every architecture, with threads for ranks."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM

from kvrelay.checkpoint.architectures import DENSE, MIXTURES_OF_EXPERTS
from kvrelay.checkpoint.families import FAMILIES
from kvrelay.errors import ConfigError
from kvrelay.model import sharding
from kvrelay.model.experts import group_experts
from tests.support.models import random_prompt, save_tiny_model

WITH_EXPERTS_IN_MLPS = [name for name in MIXTURES_OF_EXPERTS if name != "gemma4_text"]


class ThreadGroup:
    def __init__(self, rank, table, barrier):
        self.rank, self.size, self._table, self._barrier = rank, len(table), table, barrier

    def _all(self, tensor):
        self._table[self.rank] = tensor
        self._barrier.wait(30)
        tensors = list(self._table)
        self._barrier.wait(30)
        return tensors

    def sum(self, tensor):
        return torch.stack(self._all(tensor)).sum(0)

    def join(self, tensor, lengths, dim):
        return torch.cat(self._all(tensor), dim)


def load_with_random_biases(folder):
    """Fresh biases and sinks are all alike, which would hide a wrong cut."""
    module = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").requires_grad_(False)
    torch.manual_seed(1)
    for name, parameter in module.named_parameters():
        if name.endswith(("bias", "sinks")):
            parameter.normal_()
    return module


@pytest.mark.parametrize("model_type", DENSE + MIXTURES_OF_EXPERTS)
@pytest.mark.parametrize("tied", [False, True])
def test_two_halves_give_the_logits_of_the_whole(model_type, tied, tmp_path):
    changes = {"attention_bias": True, "mlp_bias": True} if model_type == "llama" else {}
    folder = save_tiny_model(tmp_path, model_type, vocab_size=513, tie_word_embeddings=tied, **changes)
    whole, *halves = (load_with_random_biases(folder) for _ in range(3))
    table, barrier, ids = [None] * 2, threading.Barrier(2), torch.tensor([random_prompt(60)])
    for rank, half in enumerate(halves):
        group = ThreadGroup(rank, table, barrier)
        sharding.shard_layers(half.model.layers, group)
        sharding.shard_vocabulary(half.model.embed_tokens, half.lm_head, group)

    with ThreadPoolExecutor(2) as threads:
        for logits in threads.map(lambda half: half(ids, use_cache=False).logits, halves):
            torch.testing.assert_close(logits, whole(ids).logits, atol=2e-3, rtol=0)
    on_all_ranks = sum(
        weight.numel() for name, weight in whole.named_parameters() if re.search("_a_proj|per_layer", name)
    )
    assert halves[0].num_parameters() < 0.52 * (whole.num_parameters() + on_all_ranks)


@pytest.mark.parametrize("model_type", [name for name in DENSE + MIXTURES_OF_EXPERTS if not FAMILIES[name].is_latent])
def test_four_ranks_with_copies_of_two_kv_heads_give_the_logits_of_the_whole(model_type, tmp_path):
    changes = {"llama": {"attention_bias": True}, "gemma4_text": {"num_key_value_heads": 2}}.get(model_type, {})
    folder = save_tiny_model(tmp_path, model_type, **changes)
    whole, *shares = (load_with_random_biases(folder) for _ in range(5))
    table, barrier, ids = [None] * 4, threading.Barrier(4), torch.tensor([random_prompt(60)])
    assert sharding.ranks_per_kv_head(whole.config, 4) == 2
    for rank, each in enumerate(shares):
        sharding.shard_layers(each.model.layers, ThreadGroup(rank, table, barrier), kv_copies=2)

    with ThreadPoolExecutor(4) as threads:
        for logits in threads.map(lambda each: each(ids, use_cache=False).logits, shares):
            torch.testing.assert_close(logits, whole(ids).logits, atol=2e-3, rtol=0)


def test_a_layer_with_too_few_queries_for_the_copies_is_refused(llama):
    layers = load_with_random_biases(llama).model.layers
    with pytest.raises(ConfigError, match="4 ranks for each KV head, which does not divide the 2 query heads"):
        sharding.shard_layers(layers, ThreadGroup(0, [None] * 8, None), kv_copies=4)


@pytest.mark.parametrize("model_type", WITH_EXPERTS_IN_MLPS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.2)])
@pytest.mark.parametrize("size", [3, 5])
def test_uneven_shares_of_experts_add_up_to_the_whole(model_type, dtype, tolerance, size, tmp_path):
    folder = save_tiny_model(tmp_path, model_type, intermediate_size=64, moe_intermediate_size=64)
    whole, *shares = (load_with_random_biases(folder).to(dtype).model.layers[-1] for _ in range(size + 1))
    for rank, layer in enumerate(shares):
        sharding.cut_mlps([layer], ThreadGroup(rank, [None] * size, None))
    hidden = 0.3 * torch.randn(1, 20, 64, dtype=dtype)

    def output(layer):
        return (out[0] if isinstance(out := layer.mlp(hidden), tuple) else out).float()

    torch.testing.assert_close(sum(map(output, shares)), output(whole), atol=tolerance, rtol=0)


@pytest.mark.parametrize("model_type", WITH_EXPERTS_IN_MLPS)
@pytest.mark.parametrize("whole_experts", [False, True])
def test_grouped_experts_on_three_ranks_add_up_to_transformers_own(model_type, whole_experts, tiny_model):
    whole, *shares = (load_with_random_biases(tiny_model(model_type)).model.layers[-1] for _ in range(4))
    for rank, layer in enumerate(shares):
        sharding.cut_mlps([layer], ThreadGroup(rank, [None] * 3, None), whole_experts=whole_experts)
        group_experts(layer)
    hidden = 0.3 * torch.randn(1, 20, 64)

    def output(layer):
        return out[0] if isinstance(out := layer.mlp(hidden), tuple) else out

    torch.testing.assert_close(sum(map(output, shares)), output(whole), atol=1e-4, rtol=0)
    assert [len(layer.mlp.experts.down_proj) for layer in shares] == ([1, 1, 2] if whole_experts else [4, 4, 4])


def test_more_ranks_than_whole_experts_are_refused(tiny_model):
    layers = load_with_random_biases(tiny_model("mixtral")).model.layers
    with pytest.raises(ConfigError, match="moe_expert_parallel_size is 5, but a layer has only 4 experts"):
        sharding.cut_mlps(layers, ThreadGroup(0, [None] * 5, None), whole_experts=True)


def test_a_size_that_does_not_fit_the_heads_is_refused(llama, start_engine):
    with pytest.raises(ConfigError, match=r"size 3 does not divide the model's 2 KV heads.*one of 1, 2, 4, or"):
        start_engine(llama, tensor_parallel_size=3)
