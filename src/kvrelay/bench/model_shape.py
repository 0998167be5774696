"""What can be known of a model from its config, before any server runs."""

from dataclasses import dataclass, replace
from typing import Any, Self

from kvrelay.checkpoint import gemma4
from kvrelay.checkpoint.architectures import decoder_section, layer_types_of_hybrid
from kvrelay.checkpoint.families import FAMILIES, Family
from kvrelay.checkpoint.files import resolve_config
from kvrelay.checkpoint.kv_cache import keeps_fp8
from kvrelay.checkpoint.weights import unstated_dtype
from kvrelay.core.layout import ITEM_BYTES, STATE_DTYPE, CacheSpec, HeadShape, ceil_div
from kvrelay.errors import ConfigError
from kvrelay.system.files import read_mapping
from kvrelay.system.sizes import MIB

POOL_HEADROOM = 1.3
"""Stores start to evict before they are full, and keep checksums beside the pages."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelShape:
    vocab_size: int
    dtype: str
    kv_bytes_per_token: int
    products_per_token: int
    """The multiplications that a token takes in the layers' matrices."""
    products_per_pair: int
    """Those of one token attending to one other, in one layer."""
    windows: tuple[int | None, ...]
    """Of each attention layer."""
    state_bytes: int = 0
    """Of one snapshot of a hybrid model's recurrent state."""
    keeps_fp8: bool = False

    @classmethod
    def read(cls, model: str, dtype: str, kv_cache_dtype: str = "auto") -> Self:
        folder = resolve_config(model)
        config = read_mapping(folder / "config.json")
        try:
            decoder = config | decoder_section(config) | (config.get("text_config") or {})
            if dtype == "auto":
                stated = (section.get(key) for section in (config, decoder) for key in ("dtype", "torch_dtype"))
                dtype = next(filter(None, stated), unstated_dtype(config))
            if decoder.get("model_type") == gemma4.MODEL_TYPE:
                shape = cls._of_gemma4(decoder, dtype)
            else:
                shape = cls._of(_family(decoder).defaults | decoder, dtype)
        except KeyError as missing:
            raise ConfigError(f"the config of {model!r} has no {missing}") from None
        except (TypeError, ValueError, ZeroDivisionError) as error:
            raise ConfigError(f"the config of {model!r} does not describe a decoder's shape: {error}") from None
        if not keeps_fp8(kv_cache_dtype, folder, config, dtype):
            return shape
        return replace(shape, keeps_fp8=True, kv_bytes_per_token=shape.kv_bytes_per_token // ITEM_BYTES.get(dtype, 2))

    @classmethod
    def _of(cls, config: dict[str, Any], dtype: str) -> Self:
        hidden, heads, layers = (
            int(config[key]) for key in ("hidden_size", "num_attention_heads", "num_hidden_layers")
        )
        kv_width, projections, per_pair = (_latent if config.get("kv_lora_rank") else _plain)(config, hidden, heads)
        expert_width = int(
            config.get("moe_intermediate_size") or config.get("block_ff_dim") or config["intermediate_size"]
        )
        mlp_width = expert_width * int(config.get("num_experts_per_tok") or 1)
        if min(hidden, layers, per_pair, kv_width, mlp_width) < 1:
            raise ValueError("its sizes must be positive")
        attending = layer_types_of_hybrid(config).count("full_attention") if _family(config).is_hybrid else layers
        recurrent = layers - attending
        return cls(
            vocab_size=config["vocab_size"],
            dtype=dtype,
            kv_bytes_per_token=attending * kv_width * ITEM_BYTES.get(dtype, 2),
            products_per_token=layers * (projections + 3 * hidden * mlp_width),
            products_per_pair=per_pair,
            windows=(None,) * attending if recurrent else _windows(config, layers),
            state_bytes=recurrent * _state_words(config) * ITEM_BYTES[STATE_DTYPE] if recurrent else 0,
        )

    @classmethod
    def _of_gemma4(cls, config: dict[str, Any], dtype: str) -> Self:
        """Its KV is counted as pages hold it, with their padding."""
        hidden, heads, layers = int(config["hidden_size"]), config["num_attention_heads"], gemma4.read_layers(config)
        own = [(each.window, HeadShape(each.kv_heads, each.head_dim)) for each in layers if each.has_own_kv]
        if min(hidden, heads, *(size for _, shape in own for size in shape)) < 1:
            raise ValueError("its sizes must be positive")
        spec = CacheSpec.of_layers(dict(enumerate(own)), 1, dtype if dtype in ITEM_BYTES else "bfloat16")
        query_widths = [heads * each.head_dim for each in layers]
        projected = 2 * sum(query_widths) + sum(2 * shape.width for _, shape in own)
        mlps = len(layers) + (len(layers) - len(own) if config.get("use_double_wide_mlp") else 0)
        experts = config["top_k_experts"] * config["moe_intermediate_size"] if config.get("enable_moe_block") else 0
        return cls(
            vocab_size=config["vocab_size"],
            dtype=dtype,
            kv_bytes_per_token=len(spec.groups) * spec.kv_bytes,
            products_per_token=hidden * (projected + 3 * (mlps * config["intermediate_size"] + len(layers) * experts)),
            products_per_pair=2 * query_widths[-1],  # of a full layer, where most pairs of a long prompt are
            windows=tuple(each.window for each in layers),
        )

    @property
    def snapshot_tokens(self) -> int:
        """The tokens whose KV takes as much room as a snapshot."""
        return ceil_div(self.state_bytes, self.kv_bytes_per_token)

    def pool_bytes(self, tokens: int) -> int:
        """The size of a pool that keeps this many tokens."""
        return (int(tokens * self.kv_bytes_per_token * POOL_HEADROOM) // MIB + 64) * MIB

    def prefill_products(self, tokens: int) -> int:
        """The multiplications in computing a prompt's first `tokens`."""
        pairs = sum(self.windows.count(window) * _pairs(tokens, window) for window in set(self.windows))
        return tokens * self.products_per_token + pairs * self.products_per_pair


def _plain(config: dict[str, Any], hidden: int, heads: int) -> tuple[int, int, int]:
    """Of one layer's attention: the values that a token keeps, and the multiplications for a token and for a pair."""
    head_dim = int(config.get("head_dim") or hidden // heads)
    query_width, kv_width = heads * head_dim, 2 * int(config.get("num_key_value_heads") or heads) * head_dim
    return kv_width, hidden * (2 * query_width + kv_width), 2 * query_width


def _latent(config: dict[str, Any], hidden: int, heads: int) -> tuple[int, int, int]:
    """As `_plain`."""
    if config.get("index_topk"):
        raise ValueError("sparse attention is not supported")
    keys = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    rank, plain, rotated, value = (int(config[key]) for key in keys)
    query_width, query_rank = heads * (plain + rotated), int(config.get("q_lora_rank") or 0)
    queries = query_rank * (hidden + query_width) or hidden * query_width
    others = hidden * (rank + rotated + heads * value) + rank * heads * (plain + value)
    return rank + rotated, queries + others, query_width + heads * value


def _family(config: dict[str, Any]) -> Family:
    """A pool is also planned for models that only other engines serve."""
    return FAMILIES.get(config.get("model_type", ""), Family())


def _state_words(config: dict[str, Any]) -> int:
    """Of one recurrent layer: the last inputs of its convolution, and its matrices."""
    hidden = int(config["hidden_size"])
    if config["model_type"] == "lfm2":
        return hidden * (int(config["conv_L_cache"]) - 1)
    if config["model_type"] == "granitemoehybrid":  # each KV head has a copy of the keys' and queries' inputs
        values, key_dim, taps = (
            int(config["mamba_expand"]) * hidden,
            int(config["mamba_d_state"]),
            int(config["mamba_d_conv"]),
        )
        keys = key_dim * int(config["num_key_value_heads"])
    else:
        key_dim, taps = int(config["linear_key_head_dim"]), int(config["linear_conv_kernel_dim"])
        keys = key_dim * int(config["linear_num_key_heads"])
        values = int(config["linear_num_value_heads"]) * int(config["linear_value_head_dim"])
    return (2 * keys + values) * (taps - 1) + key_dim * values


def _windows(config: dict[str, Any], layers: int) -> tuple[int | None, ...]:
    window = int(config.get("sliding_window") or 0) or None
    if kinds := config.get("layer_types"):
        return tuple(window if kind == "sliding_attention" else None for kind in kinds)
    if not config.get("use_sliding_window", True):
        return (None,) * layers
    period = config.get("sliding_window_pattern") or _family(config).full_layer_period or layers + 1
    return tuple(window if (layer + 1) % period else None for layer in range(layers))


def _pairs(tokens: int, window: int | None) -> int:
    seen = min(tokens, window or tokens)
    return seen * (seen + 1) // 2 + (tokens - seen) * seen
