"""Hybrid and latent models with the config keys, tensor names and dtypes under which they are published.

The sizes are tiny. The files are written from the names alone, since transformers saves some models in another way.
"""

import json
import re
from functools import partial
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from kvrelay.bench.model_shape import ModelShape
from kvrelay.core.request import CachedTokens
from kvrelay.errors import RequestError
from kvrelay.frontend.text.tokenizer import load_tokenizer
from tests.support.engines import BLOCK
from tests.support.models import VOCAB, edited_copy, random_prompt
from tests.support.parity import uncached_tokens
from tests.support.quantized import LAYOUTS, fp8, gptq, packed, with_rounded_inputs

WIDTH, EXPERTS = 64, 4
SIZES = {"vocab_size": VOCAB, "hidden_size": WIDTH, "num_attention_heads": 4, "max_position_embeddings": 4096}


def under(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def weights(**shapes):
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def mlp(prefix):
    return under(prefix, weights(gate_proj=(32, WIDTH), up_proj=(32, WIDTH), down_proj=(WIDTH, 32)))


def decoder(layers, prefix="model", norm="norm"):
    numbered = {name: shape for number, layer in enumerate(layers) for name, shape in under(number, layer).items()}
    return under(prefix, weights(embed_tokens=(VOCAB, WIDTH), **{norm: WIDTH}) | under("layers", numbered))


HEAD, NORMS = weights(lm_head=(VOCAB, WIDTH)), weights(input_layernorm=WIDTH, post_attention_layernorm=WIDTH)
ROUTER = {"mlp.gate.weight": (EXPERTS, WIDTH)}
SINGLE_EXPERTS = {name: shape for expert in range(EXPERTS) for name, shape in mlp(f"mlp.experts.{expert}").items()}
STACKED_EXPERTS = under("mlp.experts", {"gate_up_proj": (EXPERTS, 64, WIDTH), "down_proj": (EXPERTS, WIDTH, 32)})
KV = weights(k_proj=(32, WIDTH), v_proj=(32, WIDTH))

# Qwen3.5 and Qwen3-Next

QWEN = SIZES | {
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 4,
    "mlp_only_layers": [],
}
QWEN_MOE = {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN_MOE |= {"shared_expert_intermediate_size": 32}
QWEN_SHARED = ROUTER | mlp("mlp.shared_expert") | {"mlp.shared_expert_gate.weight": (1, WIDTH)}


def qwen_tensors(prefix, projections, mlps):
    """The MTP layer has single experts even where the model's are stacked."""
    net = {"A_log": 4, "dt_bias": 4} | weights(conv1d=(128, 1, 4), norm=16, out_proj=(WIDTH, 64), **projections)
    attention = under("self_attn", KV | weights(q_proj=(128, WIDTH), o_proj=(WIDTH, 64), q_norm=16, k_norm=16))
    mtp = weights(fc=(WIDTH, 2 * WIDTH), norm=WIDTH, pre_fc_norm_embedding=WIDTH, pre_fc_norm_hidden=WIDTH)
    mtp |= under("layers.0", NORMS | attention | QWEN_SHARED | SINGLE_EXPERTS)
    return decoder([NORMS | under("linear_attn", net) | mlps, NORMS | attention | mlps], prefix) | under("mtp", mtp)


def qwen3_5(experts=None):
    name = "qwen3_5_moe" if experts else "qwen3_5"
    rope = {"rope_type": "default", "rope_theta": 10**7, "partial_rotary_factor": 0.5}
    text = QWEN | (QWEN_MOE if experts else {"intermediate_size": 32})
    text |= {"model_type": f"{name}_text", "dtype": "bfloat16", "mamba_ssm_dtype": "float32", "attn_output_gate": True}
    text |= {"layer_types": ["linear_attention", "full_attention"], "mtp_num_hidden_layers": 1}
    text |= {"output_gate_type": "swish"}  # since Qwen3.6
    text |= {"rope_parameters": rope | {"mrope_interleaved": True, "mrope_section": [2, 1, 1]}}
    vision = {"model_type": name, "depth": 1, "hidden_size": 16, "num_heads": 2, "deepstack_visual_indexes": []}
    config = {"model_type": name, "text_config": text, "vision_config": vision, "tie_word_embeddings": not experts}
    inputs = {"in_proj_qkv": (128, WIDTH), "in_proj_z": (64, WIDTH), "in_proj_a": (4, WIDTH), "in_proj_b": (4, WIDTH)}
    tensors = qwen_tensors("model.language_model", inputs, QWEN_SHARED | experts if experts else mlp("mlp"))
    return config, tensors | {"model.visual.blocks.0.attn.qkv.weight": (48, 16)} | (HEAD if experts else {})


def qwen3_next():
    config = QWEN | QWEN_MOE | {"model_type": "qwen3_next", "torch_dtype": "bfloat16", "intermediate_size": 32}
    config |= {"partial_rotary_factor": 0.25, "rope_scaling": None, "rope_theta": 10**7, "use_sliding_window": False}
    inputs = {"in_proj_qkvz": (192, WIDTH), "in_proj_ba": (8, WIDTH)}
    return config, qwen_tensors("model", inputs, QWEN_SHARED | SINGLE_EXPERTS) | HEAD


# LFM2 and Granite


def lfm2(**keys):
    config = SIZES | {"model_type": "lfm2", "num_hidden_layers": 2, "num_key_value_heads": 2, "num_heads": 4}
    config |= {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 32}
    config |= {"conv_L_cache": 3, "conv_bias": False, "conv_dim": WIDTH, "use_pos_enc": True, "norm_eps": 1e-5}
    rest = weights(operator_norm=WIDTH, ffn_norm=WIDTH)
    rest |= under("feed_forward", weights(w1=(96, WIDTH), w3=(96, WIDTH), w2=(WIDTH, 96)))
    conv = under("conv", weights(conv=(WIDTH, 1, 3), in_proj=(3 * WIDTH, WIDTH), out_proj=(WIDTH, WIDTH)))
    attention = KV | weights(q_proj=(64, WIDTH), out_proj=(WIDTH, 64), q_layernorm=16, k_layernorm=16)
    return config | keys, decoder([rest | conv, rest | under("self_attn", attention)], norm="embedding_norm")


def granite(experts, first="mamba", positions="nope"):
    config = SIZES | {"model_type": "granitemoehybrid", "num_hidden_layers": 2, "num_key_value_heads": 2}
    config |= {"layer_types": [first, "attention"], "position_embedding_type": positions, "tie_word_embeddings": True}
    config |= {"num_local_experts": experts, "num_experts_per_tok": experts // 2, "rope_scaling": None}
    config |= {"intermediate_size": 32, "shared_intermediate_size": 32, "normalization_function": "rmsnorm"}
    config |= {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_d_conv": 4, "mamba_expand": 2}
    config |= {"attention_multiplier": 0.25, "embedding_multiplier": 2, "logits_scaling": 6, "rope_theta": 10000}
    rest = NORMS | under("shared_mlp", weights(input_linear=(64, WIDTH), output_linear=(WIDTH, 32)))
    if experts:
        stacked = weights(input_linear=(experts, 64, WIDTH), output_linear=(experts, WIDTH, 32))
        rest |= under("block_sparse_moe", stacked | {"router.layer.weight": (experts, WIDTH)})
    mamba = {"A_log": 8, "D": 8, "dt_bias": 8, "conv1d.bias": 160}
    mamba |= weights(conv1d=(160, 1, 4), in_proj=(296, WIDTH), norm=128, out_proj=(WIDTH, 128))
    attention = under("self_attn", KV | weights(q_proj=(64, WIDTH), o_proj=(WIDTH, 64)))
    return config, decoder([rest | (under("mamba", mamba) if first == "mamba" else attention), rest | attention])


# Latent attention


def latent(model_type, mtp_layers=1, **keys):
    """The MTP layer is numbered after the model's own."""
    config = SIZES | {"model_type": model_type, "num_hidden_layers": 2, "num_nextn_predict_layers": mtp_layers}
    config |= {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
    config |= {"first_k_dense_replace": 1, "intermediate_size": 32, "moe_intermediate_size": 32}
    config |= {"n_routed_experts": EXPERTS, "n_shared_experts": 1, "num_experts_per_tok": 2, "topk_method": "noaux_tc"}
    config |= {"n_group": 1, "topk_group": 1, "num_key_value_heads": 4, "tie_word_embeddings": False}
    attention = weights(q_a_proj=(32, WIDTH), q_a_layernorm=32, q_b_proj=(96, 32), o_proj=(WIDTH, 64))
    attention |= weights(kv_a_proj_with_mqa=(40, WIDTH), kv_a_layernorm=32, kv_b_proj=(128, 32))
    common = NORMS | under("self_attn", attention | ({"rotary_emb.inv_freq": 4} if model_type == "kimi_k2" else {}))
    sparse = common | ROUTER | {"mlp.gate.e_score_correction_bias": EXPERTS} | SINGLE_EXPERTS
    sparse |= mlp("mlp.shared_experts")
    mtp = sparse | weights(eh_proj=(WIDTH, 2 * WIDTH), embed_tokens=(VOCAB, WIDTH), enorm=WIDTH, hnorm=WIDTH)
    mtp |= under("shared_head", weights(head=(VOCAB, WIDTH), norm=WIDTH))
    return config | keys, decoder([common | mlp("mlp"), sparse, *[mtp] * mtp_layers]) | HEAD


def with_own_code(model_type, mtp_layers, beta_fast):
    yarn = {"type": "yarn", "factor": 64, "original_max_position_embeddings": 64, "mscale": 1.0, "mscale_all_dim": 1.0}
    code = {"AutoConfig": "absent.Config", "AutoModelForCausalLM": "absent.Model"}
    keys = {"rope_scaling": yarn | {"beta_fast": beta_fast, "beta_slow": 1}, "rope_theta": 10000, "auto_map": code}
    return latent(model_type, mtp_layers, scoring_func="sigmoid", moe_layer_freq=1, ep_size=1, **keys)


class Quantizer(NamedTuple):
    config: dict
    write: object
    matrices: str
    inputs: str = None


def fp8_by_block(scale_dtype, inputs="group", **keys):
    write = partial(fp8, by="block", scale_name="weight_scale_inv", scale_dtype=scale_dtype)
    return Quantizer(LAYOUTS["fp8-block"].config | keys, write, r"(?<!eh)_proj(_qkv|_z|_qkvz|_with_mqa)?$", inputs)


ROUTED = r"^model\..*\.experts\."
LEFT_OUT = ("lm_head", "model.language_model.embed_tokens", "-:.*attn.*", "-:.*shared_expert.*", "-:.*mtp.*")
QWEN_GPTQ = LAYOUTS["gptq"].config | {"desc_act": False, "dynamic": {name: {} for name in LEFT_OUT}}
DEEPSEEK, KIMI = with_own_code("deepseek_v3", 1, 32), with_own_code("kimi_k2", 0, 1.0)
CHECKPOINTS = {
    "Qwen3.5 dense": (*qwen3_5(), None),
    "Qwen3.5 dense FP8": (*qwen3_5(), fp8_by_block(torch.bfloat16)),
    "Qwen3.5 MoE": (*qwen3_5(STACKED_EXPERTS), None),
    "Qwen3.5 MoE FP8": (*qwen3_5(SINGLE_EXPERTS), fp8_by_block(torch.bfloat16)),
    "Qwen3.5 MoE GPTQ": (*qwen3_5(SINGLE_EXPERTS), Quantizer(QWEN_GPTQ, gptq, ROUTED)),
    "Qwen3-Next": (*qwen3_next(), None),
    "Qwen3-Next FP8": (*qwen3_next(), fp8_by_block(torch.float32)),
    "LFM2": (*lfm2(block_ff_dim=128, full_attn_idxs=[1], rope_theta=1e6), None),
    "LFM2.5": (*lfm2(intermediate_size=128, layer_types=["conv", "full_attention"], tie_embedding=True), None),
    "Granite 4.0 H tiny": (*granite(EXPERTS), None),
    "Granite 4.0 H micro": (*granite(0), None),
    "Granite 4.0 micro": (*granite(0, "attention", "rope"), None),
    "DeepSeek-V3": (*DEEPSEEK, fp8_by_block(torch.float32)),
    "DeepSeek-V3.1": (*DEEPSEEK, fp8_by_block(torch.float8_e8m0fnu, "powers", scale_fmt="ue8m0")),
    "Kimi K2": (*KIMI, fp8_by_block(torch.float32)),
    "Kimi K2 Thinking": (
        *KIMI,
        Quantizer(LAYOUTS["compressed-int4"].config, partial(packed, is_symmetric=True), ROUTED),
    ),
    "GLM-4.7-Flash": (*latent("glm4_moe_lite", partial_rotary_factor=1.0, rope_scaling=None, rope_theta=10**6), None),
}
IN_FLOAT32 = re.compile(r"language_model.*(A_log|linear_attn\.norm\.weight)|e_score_correction_bias")


def random_tensor(name, shape):
    values = 0.2 * torch.randn(shape)
    values += -3 if name.endswith("A_log") else 1 if "norm" in name else 0
    return values if IN_FLOAT32.search(name) else values.bfloat16()


def save(folder, config, tensors):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
    return folder


def save_with_reference(folder, config, shapes, quantizer):
    """transformers reads the weights that a quantized checkpoint means."""
    torch.manual_seed(0)
    meant = {name: random_tensor(name, shape) for name, shape in shapes.items()}
    stored = dict(meant)
    for matrix in (name.removesuffix(".weight") for name in shapes if quantizer):
        if re.search(quantizer.matrices, matrix):
            tensors, meant[f"{matrix}.weight"] = quantizer.write(stored.pop(f"{matrix}.weight").float())
            stored |= under(matrix, tensors)
    own = AutoConfig.for_model(**config | {"model_type": config["model_type"].replace("kimi_k2", "deepseek_v3")})
    loader = AutoModelForImageTextToText if "text_config" in config else AutoModelForCausalLM
    meant = {name: each for name, each in meant.items() if "visual" not in name}
    reference, report = loader.from_pretrained(
        save(folder / "meant", config, meant), config=own, dtype=torch.float32, output_loading_info=True
    )
    assert all("visual" in name for name in report["missing_keys"])
    published = save(
        folder / "model", config | ({"quantization_config": quantizer.config} if quantizer else {}), stored
    )
    return published, with_rounded_inputs(reference, quantizer and quantizer.inputs)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_it_equals_transformers_cold_and_from_the_pool(name, start_engine, tmp_path):
    (model, reference), prompt = save_with_reference(tmp_path, *CHECKPOINTS[name]), random_prompt(3 * BLOCK - 1)
    writer, reader = (start_engine(model, dtype="float32", pool=tmp_path / "pool") for _ in range(2))

    cold, hit = (engine.generate(prompt, max_tokens=4, logprobs=0) for engine in (writer, reader))

    assert cold.tokens == hit.tokens == uncached_tokens(reference, prompt, 4)
    assert hit.cached == CachedTokens(pool=2 * BLOCK)
    logprobs = reference(torch.tensor([prompt]), use_cache=False).logits[0, -1].log_softmax(-1)
    assert hit.logprobs[0].chosen == pytest.approx(logprobs.max().item(), abs=1e-3)
    assert ModelShape.read(str(model), "float32").kv_bytes_per_token == reader.ready.kv_bytes_per_token


def test_scales_in_powers_of_2_are_in_the_key(start_engine, tmp_path):
    model, _ = save_with_reference(tmp_path, *CHECKPOINTS["DeepSeek-V3.1"])
    other = edited_copy(model, tmp_path / "other", quantization_config=LAYOUTS["fp8-block"].config)
    engines = [start_engine(each, pool=tmp_path / "pool") for each in (model, other, model)]
    assert [engine.generate(random_prompt(BLOCK + 1), max_tokens=1).cached.pool for engine in engines] == [0, 0, BLOCK]


def test_kimi_says_why_it_takes_no_text(tmp_path, caplog):
    (tmp_path / "tiktoken.model").write_text("IQ== 0\n")
    tokenizer = load_tokenizer(tmp_path)
    with pytest.raises(RequestError, match=r"its tiktoken\.model needs code .* add a tokenizer\.json"):
        tokenizer.encode("Hello", add_special_tokens=True)
    assert "tiktoken.model" in caplog.text


@pytest.mark.parametrize("name", ["Qwen3.5 dense", "Qwen3.5 MoE FP8"])
def test_decay_rates_in_float32_are_not_rounded(name, start_engine, tmp_path):
    model, reference = save_with_reference(tmp_path, *CHECKPOINTS[name])
    engine, stored = start_engine(model), reference.model.language_model.layers[0].linear_attn.A_log
    assert engine.ready.dtype == "bfloat16" and not torch.equal(stored.bfloat16().float(), stored)
    assert torch.equal(engine.engine._executor.model.module.model.layers[0].linear_attn.A_log, stored)
    assert len(engine.generate(random_prompt(20), max_tokens=2).tokens) == 2
