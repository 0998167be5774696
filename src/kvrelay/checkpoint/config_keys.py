"""Which keys of a model's config shape its KV."""

from typing import Any

from kvrelay.checkpoint.families import FAMILIES, Family

# A list of what counts, not of what does not: transformers adds keys from release to release, and servers on
# different releases must agree. A test fails on any key of a served architecture that nobody has judged.
KV_SHAPING_KEYS = (
    "attn_logit_softcapping",
    "head_dim",
    "hidden_act",
    "hidden_activation",
    "layer_types",
    "max_position_embeddings",
    "model_type",
    "n_group",
    "norm_topk_prob",
    "num_attention_heads",
    "num_experts_per_tok",
    "num_key_value_heads",
    "partial_rotary_factor",
    "query_pre_attn_scalar",
    "rms_norm_eps",
    "rope_parameters",
    "routed_scaling_factor",
    "sliding_window",
    "swiglu_alpha",
    "swiglu_limit",
    "topk_group",
)
_SHOWN_BY_THE_WEIGHTS = {
    *("vocab_size", "hidden_size", "intermediate_size", "moe_intermediate_size", "num_hidden_layers"),
    *("num_experts", "num_local_experts", "decoder_sparse_step", "mlp_only_layers"),
    *("attention_bias", "mlp_bias", "tie_word_embeddings"),
    *("n_routed_experts", "n_shared_experts", "first_k_dense_replace", "use_qk_norm"),
    *("enable_moe_block", "use_double_wide_mlp", "hidden_size_per_layer_input", "vocab_size_per_layer_input"),
    *("linear_conv_kernel_dim", "shared_expert_intermediate_size", "shared_intermediate_size"),
    *("conv_L_cache", "conv_bias", "block_auto_adjust_ff_dim", "block_ffn_dim_multiplier", "block_multiple_of"),
    *("mamba_conv_bias", "mamba_proj_bias", "mamba_d_conv", "mamba_d_head", "mamba_expand", "mamba_n_groups"),
}
_FOLDED_INTO_OTHER_KEYS = {
    *("use_sliding_window", "max_window_layers", "sliding_window_pattern", "_sliding_window_pattern"),
    *("original_max_position_embeddings", "rope_theta", "rope_scaling", "rope_local_base_freq"),
    *("per_layer_config", "full_attn_idxs"),
}
_NO_EFFECT_IN_ANY_MODEL = {
    *("_name_or_path", "_commit_hash", "_attn_implementation_autoset", "transformers_version"),
    *("transformers.js_config", "unsloth_fixed", "unsloth_version", "use_cache", "cache_implementation"),
    *("return_dict", "output_attentions", "output_hidden_states", "output_router_logits"),
    *("id2label", "label2id", "problem_type", "initializer_range", "router_aux_loss_coef"),
    *("attention_dropout", "embd_pdrop", "resid_pdrop"),
    "context_len",  # SGLang's note of the longest request that it admits
}
_NO_EFFECT_IN_SERVED_MODELS = {
    *("bos_token_id", "eos_token_id", "pad_token_id", "final_logit_softcapping", "router_jitter_noise"),
    *("pretraining_tp", "chunk_size_feed_forward", "num_nextn_predict_layers", "num_mtp_layers"),
    *("architectures", "auto_map", "dtype", "torch_dtype", "transformers_weights", "is_llama_config"),
    *("logits_scaling", "mamba_chunk_size"),
}
_OFF_WHEN_FALSE = {"use_bidirectional_attention", "is_encoder_decoder", "rope_interleaved", "use_mrope"}
_JUDGED = {
    *KV_SHAPING_KEYS,
    *(_SHOWN_BY_THE_WEIGHTS | _FOLDED_INTO_OTHER_KEYS | _NO_EFFECT_IN_ANY_MODEL | _NO_EFFECT_IN_SERVED_MODELS),
}


def shaping_values(config: Any) -> dict[str, Any]:
    """Of transformers' `config` of a served architecture."""
    keys = (*KV_SHAPING_KEYS, *FAMILIES.get(config.model_type, Family()).shaping_keys)
    return {key: value for key in keys if (value := _value_of(config, key)) is not None}


def _value_of(config: Any, key: str) -> Any:
    """A list, if the layers differ in it."""
    if key in (getattr(config, "per_layer_attributes", None) or ()):
        return [getattr(layer, key) for layer in config.per_layer_config]
    return getattr(config, key, None)


def unjudged_keys(values: dict[str, Any]) -> list[str]:
    """Of a served architecture. Our engine ignores them, but another may not: vLLM's Llama reads `is_causal`."""
    is_set = {key: bool(value) if key in _OFF_WHEN_FALSE else value is not None for key, value in values.items()}
    family = FAMILIES.get(values.get("model_type", ""), Family())
    of_family = (*family.shaping_keys, *(("qk_head_dim", "mlp_layer_types") if family.is_latent else ()))
    return sorted(key for key in values.keys() - _JUDGED.union(of_family) if is_set[key])


def all_that_may_matter(values: dict[str, Any]) -> dict[str, Any]:
    """Of any architecture, with its sections."""
    return {
        str(key): all_that_may_matter(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if key not in _NO_EFFECT_IN_ANY_MODEL
    }
