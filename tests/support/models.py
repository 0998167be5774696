"""Tiny random models, and transformers' own answers for them."""

import json
import random
from copy import deepcopy
from functools import cache

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from kvrelay.checkpoint.families import WRAPPERS

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 512
WINDOW = 48

_BASE = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    # Large weights make attention sharp, so that one wrong page changes the greedy answer.
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
ARCHITECTURES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "mistral": {"sliding_window": WINDOW},
    "ministral": {"head_dim": 16, "sliding_window": WINDOW, "layer_types": [_SLIDING, _FULL]},
    "ministral3": {
        "head_dim": 16,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 64.0,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "original_max_position_embeddings": 64,
            "llama_4_scaling_beta": 0.1,
        },
    },
    "phi3": {"sliding_window": WINDOW},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gemma2": {"head_dim": 16, "sliding_window": WINDOW, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    "gemma3_text": {
        "head_dim": 16,
        "sliding_window": WINDOW,
        "query_pre_attn_scalar": 8,
        "num_hidden_layers": 3,
        "layer_types": [_SLIDING, _SLIDING, _FULL],
    },
    "gemma4_text": {  # with all that any of its sizes has
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 16,
        "num_global_key_value_heads": 2,
        "global_head_dim": 64,
        "attention_k_eq_v": True,
        "sliding_window": WINDOW,
        "num_hidden_layers": 7,
        "layer_types": [_SLIDING, _FULL, _SLIDING, _SLIDING, _FULL, _SLIDING, _FULL],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "vocab_size_per_layer_input": VOCAB + 1,
        "hidden_size_per_layer_input": 8,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
        "final_logit_softcapping": 30.0,
        "use_bidirectional_attention": "vision",
    },
    "gpt_oss": {"head_dim": 16, "sliding_window": WINDOW, "num_local_experts": 4, "num_experts_per_tok": 2},
    "glm4_moe": {
        "head_dim": 16,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "use_qk_norm": True,
        "attention_bias": True,
        "routed_scaling_factor": 2.5,
    },
    "deepseek_v3": {
        **_LATENT,
        "q_lora_rank": 24,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
        "first_k_dense_replace": 1,
        "n_group": 2,
        "topk_group": 1,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 64.0,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "original_max_position_embeddings": 64,
        },
    },
    "glm4_moe_lite": {**_LATENT, "q_lora_rank": None, "qk_nope_head_dim": 8, "v_head_dim": 24},
}
_DELTA_NET = {
    "head_dim": 16,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", _FULL] * 2,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
_SHARED_EXPERT = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
HYBRIDS = {
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET | _SHARED_EXPERT,
    "qwen3_next": _DELTA_NET | _SHARED_EXPERT | {"mlp_only_layers": [0]},
    "lfm2": {"num_hidden_layers": 4, "full_attn_idxs": [1], "conv_bias": True, "block_auto_adjust_ff_dim": False},
    "granitemoehybrid": {
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"],
        "num_local_experts": 4,
        "shared_intermediate_size": 32,
        "mamba_n_heads": 8,
        "mamba_d_state": 16,
        "mamba_chunk_size": 32,
        "mamba_proj_bias": True,
        "attention_multiplier": 0.3,
        "embedding_multiplier": 2.0,
        "residual_multiplier": 0.7,
        "logits_scaling": 2.0,
    },
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def save_tiny_model(folder, model_type="llama", seed=0, **changes):
    """A float32 checkpoint with no tokenizer, so it takes prompts as token ids."""
    config = _wrapped_config(model_type, changes) if model_type in WRAPPERS else _config(model_type, changes)
    torch.manual_seed(seed)
    model = _loader(config).from_config(config)
    if config.get_text_config().model_type in HYBRIDS:
        _make_state_matter(model)
    if config.get_text_config().model_type == "gemma4_text":
        _make_scales_matter(model)
    if model_type == "gemma3":  # it is all zeros at first
        model.model.multi_modal_projector.mm_input_projection_weight.data.normal_(std=0.5)
    model.save_pretrained(folder)
    return folder


def _make_state_matter(model):
    """A fresh model forgets within a token or two, which would hide a wrong state, and its vectors are all alike."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.uniform_(-6, -1)
        elif weight.ndim == 1:
            weight.data += 0.2 * torch.randn_like(weight)
        elif "conv" in name.split(".")[-2]:
            weight.data.normal_(std=0.5)


def _make_scales_matter(model):
    """They are all 1 at first. Gemma 4 leaves it to the queries' norm to scale its scores, so that one is smaller."""
    for name, scale in model.state_dict().items():
        if scale.ndim == 1:
            scale.uniform_(0.7, 1.3).mul_(0.4 if "q_norm" in name else 1)


def _config(model_type, changes):
    return AutoConfig.for_model(
        model_type, **deepcopy({**_BASE, **(ARCHITECTURES | HYBRIDS).get(model_type, {}), **changes})
    )


def _wrapped_config(model_type, changes):
    """`changes` are the language model's, whose family is their `decoder`, but for those under `whole`."""
    whole = {"image_token_index": VOCAB} | changes.pop("whole", {})
    text = _config(changes.pop("decoder", WRAPPERS[model_type].decoders[0]), changes)
    shared = {key: getattr(text, key) for key in ("tie_word_embeddings", "initializer_range")}
    tower = _TOWER | {"image_size": 32, "patch_size": 2}
    if model_type.startswith("qwen3_5"):
        tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
        tower |= {"patch_size": 4, "num_position_embeddings": 25, "initializer_range": 0.2}
    if model_type == "gemma4":
        sound = _TOWER | {"output_proj_dims": 16, "subsampling_conv_channels": [4, 4]}
        tower, shared = _TOWER | {"head_dim": 8, "num_key_value_heads": 2}, shared | {"audio_config": sound}
    return AutoConfig.for_model(model_type, text_config=text, vision_config=tower, **whole, **shared)


def _loader(config):
    return AutoModelForImageTextToText if config.model_type in WRAPPERS else AutoModelForCausalLM


@cache
def reference_model(folder):
    loader = _loader(AutoConfig.from_pretrained(folder))
    return loader.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def reference_tokens(folder, prompt, count=8):
    """What transformers generates greedily when nothing ends the text, as with `ignore_eos`."""
    model = reference_model(folder)
    ids = torch.tensor([prompt])
    out = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, eos_token_id=None
    )
    return out[0, len(prompt) :].tolist()


def random_prompt(length, seed=0):
    rng = random.Random(seed)
    return [rng.randrange(3, VOCAB) for _ in range(length)]


def edited_copy(source, folder, tensors=None, files=None, **config):
    """A checkpoint with some tensors and config keys replaced, and more JSON `files`. None removes one."""

    def merge(old, changes):
        return {key: value for key, value in (old | changes).items() if key not in changes or value is not None}

    folder.mkdir(exist_ok=True)
    config = merge(json.loads((source / "config.json").read_text()), config)
    for name, values in {"config.json": config, **(files or {})}.items():
        (folder / name).write_text(json.dumps(values))
    weights = merge(load_file(source / "model.safetensors"), tensors or {})
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder
