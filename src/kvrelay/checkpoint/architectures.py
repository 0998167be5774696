"""The architectures that are served. Each has a parity test, as others can give wrong logits with no error."""

from typing import Any

from kvrelay.errors import ConfigError

DENSE = ("llama", "qwen2", "qwen3", "mistral", "ministral", "phi3", "gemma2", "gemma3_text")
MIXTURES_OF_EXPERTS = ("mixtral", "qwen3_moe", "gpt_oss", "glm4_moe")
WITH_IMAGES = ("idefics3",)

_FULL, _SLIDING = "full_attention", "sliding_attention"
_OTHER_TASKS = ("Classification", "Reward", "QuestionAnswering")
_WITHOUT_WINDOWS = ("llama", "glm4_moe")
_WITH_ONE_WINDOW = ("phi3", "mixtral", "qwen3_moe")


def check_architecture(raw_config: dict[str, Any]) -> None:
    """Takes config.json as it is, so that a model that transformers does not know is refused in the same words."""
    model_type, supported = raw_config.get("model_type"), DENSE + MIXTURES_OF_EXPERTS + WITH_IMAGES
    name = ", ".join(raw_config.get("architectures") or ["unnamed"])
    if model_type not in supported:
        raise ConfigError(
            f"architecture {name} (model_type {model_type!r}) is not supported; these are: {', '.join(supported)}"
        )
    if any(task in name for task in _OTHER_TASKS):
        raise ConfigError(f"architecture {name} is not supported: it does not generate text")
    decoder = decoder_section(raw_config)
    if takes_images(raw_config) and decoder["model_type"] != "llama":
        raise ConfigError(f"images are supported with a llama language model only, not {decoder['model_type']!r}")
    check_attention(decoder)
    _check_no_unread_window(decoder)


def check_attention(decoder: dict[str, Any]) -> None:
    kinds, model_type = set(decoder.get("layer_types") or ()), decoder["model_type"]
    if unknown := kinds - {_FULL, _SLIDING}:
        raise ConfigError(f"layer type {', '.join(sorted(unknown))} is not supported")
    if model_type in _WITHOUT_WINDOWS + _WITH_ONE_WINDOW and kinds - {kind := _kind_of_all_layers(decoder)}:
        raise ConfigError(f"these layer_types are not supported: every layer of this {model_type} model has {kind}")
    if model_type == "gemma3_text" and decoder.get("attn_logit_softcapping"):  # its class never applies it
        raise ConfigError("attn_logit_softcapping is not supported in gemma3_text")
    if decoder.get("use_bidirectional_attention") or decoder.get("is_causal") is False:
        raise ConfigError("bidirectional attention is not supported")


def _check_no_unread_window(decoder: dict[str, Any]) -> None:
    """transformers' `generate` then keeps to the window while it decodes, and not while it reads the prompt."""
    window, model_type = decoder.get("sliding_window"), decoder["model_type"]
    is_off = not window or decoder.get("use_sliding_window") is False or decoder.get("layer_types")
    if model_type in _WITHOUT_WINDOWS and not is_off and window < decoder.get("max_position_embeddings", 0):
        raise ConfigError(f"sliding_window is not supported in {model_type}; remove the key if the model has no window")


def _kind_of_all_layers(decoder: dict[str, Any]) -> str:
    """For the classes of transformers that never read `layer_types`."""
    model_type = decoder["model_type"]
    is_on = decoder.get("use_sliding_window") if model_type == "qwen3_moe" else model_type in _WITH_ONE_WINDOW
    return _SLIDING if is_on and decoder.get("sliding_window") else _FULL


def decoder_section(raw_config: dict[str, Any]) -> dict[str, Any]:
    """The keys that describe the language model."""
    if not takes_images(raw_config):
        return raw_config
    return {"model_type": "llama", **(raw_config.get("text_config") or {})}


def takes_images(raw_config: dict[str, Any]) -> bool:
    return raw_config.get("model_type") in WITH_IMAGES


def is_like_llama(model: Any) -> bool:
    """Whether its layers are Llama's, but for biases, a window, and norms of queries and keys."""
    return type(model.layers[0]).__name__.removesuffix("DecoderLayer") in ("Llama", "Qwen2", "Qwen3")
