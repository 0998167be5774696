"""Fused layers against transformers' own, in float32, where only the order of sums differs."""

from array import array

import pytest
import torch

from kvrelay.checkpoint.eos import eos_tokens
from kvrelay.core.step import Chunk, StatePages
from kvrelay.engine.executor.inputs import pack, unpack
from kvrelay.kernels import native
from kvrelay.kernels.latent import from_halves
from kvrelay.kernels.paged_state import StepState
from kvrelay.model import experts, hook
from kvrelay.model.load import load_module
from kvrelay.model.lora import AdapterSlots
from kvrelay.model.paged_model import Attachments, PagedModel
from tests.support.models import ARCHITECTURES, random_prompt, save_tiny_model
from tests.support.triton_kernels import DEVICE, error_of, needs_triton

pytestmark = needs_triton

VARIANTS = [
    ("llama", {"attention_bias": True, "mlp_bias": True}),
    ("llama", {"hidden_act": "relu", "hidden_size": 72, "head_dim": 24}),
    ("phi3", {"partial_rotary_factor": 0.75}),
    ("qwen3_moe", {"norm_topk_prob": True, "num_experts": 5, "mlp_only_layers": [0]}),
    ("qwen3_moe", {"hidden_act": "relu"}),
    ("deepseek_v3", {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}),
    ("deepseek_v3", {"rope_interleave": False, "attention_bias": True, "norm_topk_prob": False, "kv_lora_rank": 40}),
]


def randomised(module):
    """Norms start as ones and biases as zeros, which would hide a kernel that ignores them."""
    torch.manual_seed(0)
    for name, weight in module.named_parameters():
        if weight.ndim == 1 or "bias" in name:
            weight.data += 0.3 * torch.randn_like(weight)
    for name, bias in module.named_buffers():
        if name.endswith("e_score_correction_bias"):
            bias += 0.3 * torch.rand_like(bias)
    return module


def causal(layer, q, k, v, scoring):
    if expansion := scoring.expansion:
        compressed, rotated = from_halves(k, v, expansion.rank)
        k, v = (torch.einsum("tr,hdr->thd", compressed, each) for each in (expansion.keys, expansion.values))
        k = torch.cat([k, rotated[:, None].expand(-1, q.shape[1], -1)], dim=2)
    q, k, v = (part.transpose(0, 1) for part in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=True, scale=scoring.scale, enable_gqa=True
    )
    return out.transpose(0, 1).contiguous()


FUSED = [name for name in ARCHITECTURES if name != "gemma4_text"]


@pytest.mark.parametrize(("model_type", "changes"), [*((name, {}) for name in FUSED), *VARIANTS], ids=str)
def test_fused_layers_equal_transformers(model_type, changes, tmp_path, monkeypatch):
    from kvrelay.kernels.products import TritonGroups

    monkeypatch.setattr(
        native, "library", lambda: None
    )  # or in the interpreter, the CPU's modules would be there first
    folder = save_tiny_model(tmp_path, model_type, **changes)
    plain, fused = (randomised(load_module(folder, "float32", DEVICE, "auto", hook.register())) for _ in range(2))
    plain.set_experts_implementation("eager")
    reference = hook.Hooks(plain.model.layers)
    reference.attend = causal
    monkeypatch.setattr(experts, "groups_of", lambda chosen, own, _: TritonGroups(chosen, own, has_all=True))
    model = PagedModel(fused, eos_tokens(folder, fused.config), folder, Attachments())
    model.fuse()

    assert all(type(layer).__name__.startswith("Layer") for layer in fused.model.layers)
    for length in (1, 19, 70):
        tokens = torch.tensor(random_prompt(length), device=DEVICE)
        positions = torch.arange(5, 5 + length, device=DEVICE)
        with torch.inference_mode():
            expected = plain.model(tokens[None], position_ids=positions[None], use_cache=False).last_hidden_state[0]
        assert error_of(model.forward(tokens, positions, causal, positions), expected) < 2e-4


@pytest.mark.parametrize("model_type", ["qwen3_moe", "qwen3_next", "glm4_moe_lite"])
def test_a_router_with_an_adapter_is_not_fused(model_type, tiny_model, tmp_path, monkeypatch):
    from kvrelay.kernels.products import TritonGroups

    folder = tiny_model(model_type)
    module = load_module(folder, "float32", DEVICE, "auto", hook.register())
    adapters = AdapterSlots(module, {}, count=1, max_rank=4)
    model = PagedModel(module, frozenset(), folder, Attachments(adapters=adapters))
    monkeypatch.setattr(experts, "groups_of", lambda chosen, own, _: TritonGroups(chosen, own, has_all=True))
    mlp, x = module.model.layers[-1].mlp, torch.randn(1, 1, module.config.hidden_size, device=DEVICE)
    with torch.inference_mode():
        expected = mlp(x)
        model.fuse()
        assert error_of(mlp(x).sum(0), expected[0]) < 2e-4


def hybrid_chunk(spec, start, length, source, target):
    """`source` and `target` number the places of whole states."""
    count = len(spec.state_groups)
    state = StatePages(*(array("i", range(place * count, (place + 1) * count)) for place in (source, target)))
    tables = (array("i", [0] * spec.blocks_for(start + length)),) * len(spec.attention_groups)
    return Chunk(0, start, array("i", random_prompt(length, seed=start + source)), tables, state=state)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("qwen3_5_text", {"linear_key_head_dim": 12, "linear_value_head_dim": 24, "linear_conv_kernel_dim": 3}),
        ("qwen3_5_moe_text", {}),
        ("qwen3_next", {}),
    ],
    ids=str,
)
def test_fused_delta_nets_equal_the_plain_ones_and_leave_the_same_state(model_type, changes, tmp_path, monkeypatch):
    from kvrelay.kernels.products import TritonGroups

    folder = save_tiny_model(tmp_path, model_type, **changes)
    modules = (load_module(folder, "float32", DEVICE, "auto", hook.register()) for _ in range(2))
    plain, fused = (PagedModel(module, frozenset(), folder, Attachments()) for module in modules)
    monkeypatch.setattr(experts, "groups_of", lambda chosen, own, _: TritonGroups(chosen, own, has_all=True))
    fused.fuse()
    spec = plain.cache_spec(16)
    pages = torch.zeros(2, 4 * len(spec.state_groups), spec.page_stride_bytes, dtype=torch.uint8, device=DEVICE)

    assert type(fused.module.model.layers[0].linear_attn).__name__.startswith("DeltaNet")
    for chunks in (
        [(0, 19, 0, 0), (0, 1, 1, 1), (0, 2, 2, 2)],
        [(19, 1, 0, 3), (1, 1, 1, 1), (2, 9, 2, 2)],
        [(20, 2, 3, 0), (2, 1, 1, 1)],
    ):
        step = pack([hybrid_chunk(spec, *chunk) for chunk in chunks])
        inputs = unpack(step.buffer.to(DEVICE), step.spans, len(spec.attention_groups))
        given = (inputs.tokens, inputs.batch.positions, causal, inputs.adapters)
        expected, got = (
            model.forward(*given, state=StepState(spec, own, inputs.batch))
            for model, own in zip((plain, fused), pages, strict=True)
        )
        assert error_of(got, expected) < 2e-4
        torch.testing.assert_close(*pages.view(torch.float32), atol=1e-3, rtol=0)
