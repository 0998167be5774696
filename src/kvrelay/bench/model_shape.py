"""What a benchmark needs to know of a model before any server runs."""

from dataclasses import dataclass
from typing import Any, Self

from kvrelay.config.load import read_mapping
from kvrelay.config.sizes import MIB
from kvrelay.errors import ConfigError
from kvrelay.model.files import resolve_model

POOL_HEADROOM = 1.3
"""Stores start to evict before they are full, and keep checksums beside the pages."""


@dataclass(frozen=True, slots=True)
class ModelShape:
    vocab_size: int
    kv_bytes_per_token: int

    @classmethod
    def read(cls, model: str, dtype: str) -> Self:
        config = read_mapping(resolve_model(model, weights=False) / "config.json")
        if dtype == "auto":
            dtype = config.get("dtype") or config.get("torch_dtype") or "float32"
        try:
            return cls(config["vocab_size"], _kv_values_per_token(config) * (4 if dtype == "float32" else 2))
        except KeyError as missing:
            raise ConfigError(f"the config of {model!r} has no {missing}") from None

    def pool_bytes(self, tokens: int) -> int:
        """The size of a pool that keeps this many tokens."""
        return (int(tokens * self.kv_bytes_per_token * POOL_HEADROOM) // MIB + 64) * MIB


def _kv_values_per_token(config: dict[str, Any]) -> int:
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    return int(2 * config["num_hidden_layers"] * (config.get("num_key_value_heads") or heads) * head_dim)
