"""The CPU's layers in C, against transformers' own."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from kvrelay.core.request import CachedTokens
from kvrelay.model.cpu_layers import make_layers_native
from kvrelay.model.experts import group_experts
from kvrelay.model.hook import Hooks
from tests.support.models import random_prompt, reference_tokens, save_tiny_model

SLIDING = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
VARIANTS = [
    ("llama", {"attention_bias": True, "mlp_bias": True}),
    ("llama", {"hidden_act": "gelu"}),
    ("qwen2", SLIDING),
    ("qwen3", SLIDING),
    ("mistral", {}),
    ("ministral", {}),
    ("mixtral", {}),
    ("qwen3_moe", {"mlp_only_layers": [1]}),
]


def vary_norms_and_biases(folder):
    """They start as ones and zeros, which would hide a mix-up."""
    tensors = load_file(folder / "model.safetensors")
    varied = {name: each + 0.2 * torch.randn_like(each) for name, each in tensors.items() if each.ndim == 1}
    save_file(tensors | varied, folder / "model.safetensors", {"format": "pt"})


def layer_class(engine):
    return type(engine.engine._executor.model.module.model.layers[0]).__name__


@pytest.mark.parametrize(("model_type", "changes"), VARIANTS)
def test_native_layers_equal_transformers_cold_and_from_the_pool(kernels, model_type, changes, start_engine, tmp_path):
    model, prompt = save_tiny_model(tmp_path / "model", model_type, head_dim=32, **changes), random_prompt(100)
    vary_norms_and_biases(model)
    a, b = (start_engine(model, pool=tmp_path / "pool", max_num_tokens=37) for _ in range(2))

    cold, hit = a.generate(prompt), b.generate(prompt)

    assert layer_class(a).startswith("Native")
    assert cold.tokens == hit.tokens == reference_tokens(model, prompt)
    assert (cold.cached, hit.cached) == (CachedTokens(), CachedTokens(pool=96))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_no_further_from_float32_than_in_transformers(either_path, dtype, start_engine, tmp_path):
    model, prompt = save_tiny_model(tmp_path, "qwen3"), random_prompt(300)

    def score(module):
        logits = module(torch.tensor([prompt])).logits[0, :-1].float()
        return logits.log_softmax(-1)[range(len(logits)), prompt[1:]]

    stock = AutoModelForCausalLM.from_pretrained(model, dtype=dtype, attn_implementation="eager")
    halved, exact = score(stock), score(stock.float())
    engine = start_engine(model, dtype=str(dtype).removeprefix("torch."))
    scored = engine.generate(prompt, max_tokens=1, prompt_logprobs=0).prompt_logprobs

    ours = torch.tensor([each.chosen for each in scored])
    assert (ours - exact).abs().mean() < 1.1 * (halved - exact).abs().mean()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02), (torch.float16, 3e-3)])
@pytest.mark.parametrize("own", [range(4), range(1, 3)])
def test_native_experts_equal_transformers_on_a_ranks_share(kernels, own, dtype, tolerance, tiny_model):
    model, stock = (AutoModelForCausalLM.from_pretrained(tiny_model("qwen3_moe"), dtype=dtype) for _ in range(2))
    stock.float().set_experts_implementation("eager")
    experts, reference = (each.model.layers[0].mlp.experts for each in (model, stock))
    for stack in experts.parameters():
        stack.data = stack.data[own.start : own.stop]
    experts.own = own
    group_experts(model)
    Hooks(model.model.layers)
    make_layers_native(model.model)
    x = torch.randn(23, model.config.hidden_size).to(dtype)
    scales, chosen = torch.rand(len(x), 4).topk(2)

    with torch.inference_mode():
        got = experts(x, chosen, scales)
        expected = reference(x.float(), chosen, scales * ((chosen >= own.start) & (chosen < own.stop)))

    assert type(experts).__name__.startswith("NativeExperts")
    assert (got - expected).norm() < tolerance * expected.norm()
