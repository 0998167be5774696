"""What the config of a model like DeepSeek-V3 may say."""

from typing import Any

from kvrelay.errors import ConfigError

LATENT_KEYS = ("kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "rope_interleave")
_ONLY_VALUES = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "index_topk": None}
"""The makers' own code reads these keys. transformers' does not, and always does what these values mean."""
_HALVED = ("kv_lora_rank", "qk_rope_head_dim")


def check_latent(decoder: dict[str, Any]) -> None:
    for key, value in _ONLY_VALUES.items():
        if decoder.get(key) not in (None, value):
            raise ConfigError(f"{key} {decoder[key]!r} is not supported in {decoder['model_type']}")
    for key in _HALVED:
        if key in decoder and (not decoder[key] or decoder[key] % 2):
            raise ConfigError(f"{key} {decoder[key]!r} is not supported: latent attention needs an even size")
