"""The families of models that are served. Each has a parity test, as others can give wrong logits with no error."""

from dataclasses import dataclass, field, replace
from typing import Literal

from kvrelay.checkpoint.latent import LATENT_KEYS


@dataclass(frozen=True, slots=True, kw_only=True)
class Family:
    """What sets transformers' class for a language model apart from the plainest one."""

    windows: Literal["none", "all", "by_layer"] = "by_layer"
    """The layers to which it applies `sliding_window`. Only with "by_layer" does it read `layer_types`."""
    window_switch: str | None = None
    """A key without which it applies no window."""
    full_layer_period: int | None = None
    """Where a config lists no layer types, the last of each so many layers has no window."""
    rope_keys: tuple[str, ...] = ()
    """Those that it reads beyond the keys of their RoPE type."""
    rope_types: tuple[str, ...] = ("default", "linear", "llama3", "yarn")
    has_rope_by_layer_type: bool = False
    ignored_keys: tuple[str, ...] = ()
    """It has them in its config, and never applies them."""
    defaults: dict[str, int] = field(default_factory=dict)
    """Of the sizes that published configs leave out."""
    has_experts: bool = False
    recurrent_layer_types: tuple[str, ...] = ()
    """What `layer_types` calls its layers that keep recurrent state."""
    shaping_keys: tuple[str, ...] = ()
    """The keys of its config that shape its KV or state, beyond those of all families."""
    needs_plain_weights: bool = False
    """It can be neither quantized nor given adapters."""
    is_latent: bool = False
    """Its attention and its routers are DeepSeek-V3's."""
    shares_pages_with_vllm: bool = False
    """A test shows that both engines mean the same by a page."""

    @property
    def is_hybrid(self) -> bool:
        return bool(self.recurrent_layer_types)


@dataclass(frozen=True, slots=True)
class Wrapper:
    """A multimodal model, which has its language model under `text_config`."""

    decoders: tuple[str, ...]
    """The families that this may be. The first is meant if the config names none."""
    images: Literal["idefics3", "gemma3", "qwen3_5"] | None = None
    """The family whose processor and encoder it has. With None, only the language model is loaded."""


_DELTA_NET = Family(
    windows="none",
    rope_keys=("partial_rotary_factor",),
    recurrent_layer_types=("linear_attention",),
    shaping_keys=("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"),
)
_LATENT = Family(windows="none", has_experts=True, is_latent=True, shaping_keys=LATENT_KEYS)
FAMILIES = {
    "llama": Family(windows="none", shares_pages_with_vllm=True),
    "qwen2": Family(shares_pages_with_vllm=True),
    "qwen3": Family(shares_pages_with_vllm=True),
    "mistral": Family(shares_pages_with_vllm=True),  # with `layer_types`, transformers loads it as the next
    "ministral": Family(),
    "ministral3": Family(windows="all", rope_keys=("llama_4_scaling_beta", "max_position_embeddings")),
    "phi3": Family(
        windows="all",
        rope_keys=("partial_rotary_factor",),
        rope_types=("default", "linear", "llama3", "longrope"),  # its class takes yarn for the last
        shares_pages_with_vllm=True,
    ),
    "gemma2": Family(full_layer_period=2, shares_pages_with_vllm=True),
    "gemma3_text": Family(
        full_layer_period=6,
        has_rope_by_layer_type=True,
        ignored_keys=("attn_logit_softcapping",),
        defaults={"vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256},
    ),
    "gemma4_text": Family(
        rope_types=("default", "proportional"),
        has_rope_by_layer_type=True,
        ignored_keys=("attn_logit_softcapping",),
        has_experts=True,
        shaping_keys=("attention_k_eq_v", "num_kv_shared_layers", "top_k_experts"),
    ),
    "mixtral": Family(windows="all", has_experts=True),
    "qwen3_moe": Family(windows="all", window_switch="use_sliding_window", has_experts=True),
    "gpt_oss": Family(full_layer_period=2, has_experts=True),
    "glm4_moe": Family(windows="none", rope_keys=("partial_rotary_factor",), has_experts=True),
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": replace(_DELTA_NET, has_experts=True),
    "qwen3_next": replace(_DELTA_NET, has_experts=True),
    "lfm2": Family(
        windows="none", recurrent_layer_types=("conv",), shaping_keys=("norm_eps",), needs_plain_weights=True
    ),
    "granitemoehybrid": Family(
        windows="none",
        has_experts=True,
        recurrent_layer_types=("mamba", "linear_attention"),
        needs_plain_weights=True,
        shaping_keys=(
            *("attention_multiplier", "embedding_multiplier", "residual_multiplier", "position_embedding_type"),
            *("mamba_n_heads", "mamba_d_state", "time_step_limit"),
        ),
    ),
    "deepseek_v3": _LATENT,
    "glm4_moe_lite": _LATENT,
}
ALIASES = {"kimi_k2": "deepseek_v3"}
"""Names that transformers does not know, of checkpoints whose own code is that of a family."""
WRAPPERS = {
    "idefics3": Wrapper(("llama",), images="idefics3"),
    "gemma3": Wrapper(("gemma3_text",), images="gemma3"),
    "gemma4": Wrapper(("gemma4_text",)),
    "mistral3": Wrapper(("mistral", "ministral3")),
    "qwen3_5": Wrapper(("qwen3_5_text",), images="qwen3_5"),
    "qwen3_5_moe": Wrapper(("qwen3_5_moe_text",), images="qwen3_5"),
}
