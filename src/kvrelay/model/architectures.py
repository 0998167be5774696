"""The architectures that are served. Each has a parity test, as others can give wrong logits with no error."""

from collections.abc import Iterator
from typing import Any

from kvrelay.errors import ConfigError

DENSE = ("llama", "qwen2", "qwen3", "mistral", "phi3", "gemma2", "gemma3_text")
MIXTURES_OF_EXPERTS = ("mixtral", "qwen3_moe", "gpt_oss", "glm4_moe")
WITH_IMAGES = ("idefics3",)

_LAYER_TYPES = {"full_attention", "sliding_attention"}
_FIXED_ROPE_TYPES = {"default", "linear", "llama3", "yarn"}


def check_model_type(raw_config: dict[str, Any]) -> None:
    """Takes config.json as it is, so that a model that transformers does not know is refused in the same words."""
    model_type, supported = raw_config.get("model_type"), DENSE + MIXTURES_OF_EXPERTS + WITH_IMAGES
    if model_type not in supported:
        name = ", ".join(raw_config.get("architectures") or ["unnamed"])
        raise ConfigError(
            f"architecture {name} (model_type {model_type!r}) is not supported; these are: {', '.join(supported)}"
        )
    if raw_config.get("quantization_config"):
        raise ConfigError("quantized checkpoints (quantization_config) are not supported")


def takes_images(raw_config: dict[str, Any]) -> bool:
    return raw_config.get("model_type") in WITH_IMAGES


def is_like_llama(model: Any) -> bool:
    """Whether its layers are Llama's, but for biases, a window, and norms of queries and keys."""
    return type(model.layers[0]).__name__.removesuffix("DecoderLayer") in ("Llama", "Qwen2", "Qwen3")


def check_config(config: Any) -> None:
    if config.model_type in WITH_IMAGES:
        config = config.text_config
        if config.model_type != "llama":
            raise ConfigError(f"images are supported with a llama language model only, not {config.model_type!r}")
    if unknown := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
        raise ConfigError(f"layer type {', '.join(sorted(unknown))} is not supported")
    if unknown := set(_rope_types(config.rope_parameters)) - _FIXED_ROPE_TYPES:
        raise ConfigError(
            f"RoPE type {', '.join(sorted(unknown))} is not supported: "
            "if it rescales with the sequence's length, cached keys go stale"
        )
    if getattr(config, "use_bidirectional_attention", False) or not getattr(config, "is_causal", True):
        raise ConfigError("bidirectional attention is not supported")


def _rope_types(parameters: dict[str, Any]) -> Iterator[str]:
    """Gemma3 has one set of parameters for each layer type."""
    for section in (parameters, *parameters.values()):
        if isinstance(section, dict) and "rope_type" in section:
            yield section["rope_type"]
