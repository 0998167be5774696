"""The CPU's shorter attention and MLP modules, against transformers' own."""

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from kvrelay.core.request import CachedTokens
from kvrelay.model.cpu import rotate
from tests.support.models import random_prompt, reference_tokens, save_tiny_model

SLIDING = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
VARIANTS = [
    ("llama", {"attention_bias": True, "mlp_bias": True}),
    ("llama", {"hidden_act": "gelu"}),
    ("qwen2", SLIDING),
    ("qwen3", SLIDING),
]


def attention_class(engine):
    return type(engine.engine._executor.model.module.model.layers[0].self_attn).__name__


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("dim", [32, 96])
def test_rotating_rounds_as_transformers_does(kernels, dtype, dim):
    torch.manual_seed(0)
    x, (cos, sin) = torch.randn(7, 3, dim).to(dtype), torch.randn(2, 1, 7, dim).to(dtype)
    expected, _ = apply_rotary_pos_emb(x[None], x[None], cos, sin, unsqueeze_dim=2)

    rotate(x, cos, sin)

    torch.testing.assert_close(x, expected[0], rtol=0, atol=1e-6 if dtype == torch.float32 else 0)


@pytest.mark.parametrize(("model_type", "changes"), VARIANTS)
def test_short_layers_equal_transformers_cold_and_from_the_pool(kernels, model_type, changes, start_engine, tmp_path):
    model, prompt = save_tiny_model(tmp_path / "model", model_type, head_dim=32, **changes), random_prompt(100)
    a, b = (start_engine(model, pool=tmp_path / "pool", max_num_tokens=37) for _ in range(2))

    cold, hit = a.generate(prompt), b.generate(prompt)

    assert attention_class(a).startswith("Short")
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
