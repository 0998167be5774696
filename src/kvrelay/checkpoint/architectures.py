"""Finds the language model in a config, and refuses one that its family's class would misread."""

from typing import Any

from kvrelay.checkpoint import gemma4
from kvrelay.checkpoint.families import ALIASES, FAMILIES, WRAPPERS
from kvrelay.checkpoint.latent import check_latent
from kvrelay.errors import ConfigError

HYBRIDS = tuple(name for name, family in FAMILIES.items() if family.is_hybrid)
DENSE = tuple(name for name, family in FAMILIES.items() if not (family.has_experts or family.is_hybrid))
MIXTURES_OF_EXPERTS = tuple(name for name, family in FAMILIES.items() if family.has_experts and not family.is_hybrid)

_FULL, _SLIDING = "full_attention", "sliding_attention"
_OTHER_TASKS = ("Classification", "Reward", "QuestionAnswering")


def check_architecture(raw_config: dict[str, Any]) -> None:
    """Takes config.json as it is, so that a model that transformers does not know is refused in the same words."""
    model_type, supported = raw_config.get("model_type"), (*FAMILIES, *ALIASES, *WRAPPERS)
    name = ", ".join(raw_config.get("architectures") or ["unnamed"])
    if model_type not in supported:
        raise ConfigError(
            f"architecture {name} (model_type {model_type!r}) is not supported{_what_it_needs(raw_config)}; "
            f"these are: {', '.join(supported)}"
        )
    if any(task in name for task in _OTHER_TASKS):
        raise ConfigError(f"architecture {name} is not supported: it does not generate text")
    decoder = decoder_section(raw_config)
    if model_type in WRAPPERS:
        _check_wrapped(model_type, decoder)
    check_attention(decoder)
    _check_no_unread_window(decoder)
    if FAMILIES[decoder["model_type"]].is_latent:
        check_latent(decoder)
    if decoder["model_type"] == gemma4.MODEL_TYPE:
        gemma4.check_gemma4(decoder)


def _what_it_needs(raw_config: dict[str, Any]) -> str:
    config = raw_config | (raw_config.get("text_config") or {})
    if any(key.startswith(("mamba_", "linear_conv_", "conv_")) for key in config):
        return ": its layers keep recurrent state of another kind"
    return ": its attention is sparse" if config.get("index_topk") else ""


def _check_wrapped(wrapper: str, decoder: dict[str, Any]) -> None:
    model_type, allowed = decoder["model_type"], WRAPPERS[wrapper].decoders
    if model_type not in allowed:
        raise ConfigError(
            f"{wrapper} is supported with a {' or '.join(allowed)} language model only, not {model_type!r}"
        )
    if model_type == "mistral" and decoder.get("layer_types"):  # only at the top level does that make it a ministral
        raise ConfigError(f"layer_types are not supported in the mistral language model of {wrapper}")


def check_attention(decoder: dict[str, Any]) -> None:
    kinds, model_type = set(decoder.get("layer_types") or ()), decoder["model_type"]
    family = FAMILIES[model_type]
    if family.is_hybrid:
        kinds = _attention_of_hybrid(decoder)
    if unknown := kinds - {_FULL, _SLIDING}:
        raise ConfigError(f"layer type {', '.join(sorted(unknown))} is not supported")
    if family.windows != "by_layer" and kinds - {kind := _kind_of_all_layers(decoder)}:
        raise ConfigError(f"these layer_types are not supported: every layer of this {model_type} model has {kind}")
    if ignored := [key for key in family.ignored_keys if decoder.get(key)]:
        raise ConfigError(f"{ignored[0]} is not supported in {model_type}")
    both_ways = decoder.get("use_bidirectional_attention")
    is_of_images = both_ways == "vision" and model_type == gemma4.MODEL_TYPE
    if (both_ways and not is_of_images) or decoder.get("is_causal") is False:
        raise ConfigError("bidirectional attention is not supported")


def layer_types_of_hybrid(decoder: dict[str, Any]) -> list[str]:
    """As transformers reads them."""
    model_type, layers = decoder["model_type"], range(decoder["num_hidden_layers"])
    if kinds := decoder.get("layer_types"):
        return [_FULL if kind == "attention" else kind for kind in kinds]
    period = decoder.get("full_attention_interval", 4)
    full = {"lfm2": decoder.get("full_attn_idxs", layers), "granitemoehybrid": ()}.get(
        model_type, layers[period - 1 :: period]
    )
    return [
        _FULL if full is None or layer in full else FAMILIES[model_type].recurrent_layer_types[0] for layer in layers
    ]


def _attention_of_hybrid(decoder: dict[str, Any]) -> set[str]:
    model_type = decoder["model_type"]
    if decoder.get("mamba_n_groups", 1) != 1:
        raise ConfigError(f"mamba_n_groups other than 1 is not supported in {model_type}")
    if (gate := decoder.get("output_gate_type")) not in (None, "swish", "silu"):  # transformers does not read it
        raise ConfigError(f"output_gate_type {gate!r} is not supported in {model_type}")
    if not (kinds := set(layer_types_of_hybrid(decoder)) - set(FAMILIES[model_type].recurrent_layer_types)):
        raise ConfigError(f"a {model_type} model with no attention layer is not supported")
    return kinds


def _check_no_unread_window(decoder: dict[str, Any]) -> None:
    """transformers' `generate` then keeps to the window while it decodes, and not while it reads the prompt."""
    window, model_type = decoder.get("sliding_window"), decoder["model_type"]
    is_off = not window or decoder.get("use_sliding_window") is False or decoder.get("layer_types")
    if FAMILIES[model_type].windows == "none" and not is_off and window < decoder.get("max_position_embeddings", 0):
        raise ConfigError(f"sliding_window is not supported in {model_type}; remove the key if the model has no window")


def _kind_of_all_layers(decoder: dict[str, Any]) -> str:
    family = FAMILIES[decoder["model_type"]]
    is_on = decoder.get(family.window_switch) if family.window_switch else family.windows == "all"
    return _SLIDING if is_on and decoder.get("sliding_window") else _FULL


def decoder_section(raw_config: dict[str, Any]) -> dict[str, Any]:
    """The keys that describe the language model."""
    if family := ALIASES.get(raw_config.get("model_type", "")):
        return raw_config | {"model_type": family}
    if not (wrapper := WRAPPERS.get(raw_config.get("model_type", ""))):
        return raw_config
    return {"model_type": wrapper.decoders[0], **(raw_config.get("text_config") or {})}


def is_loaded_whole(raw_config: dict[str, Any]) -> bool:
    """Whether it is a multimodal model that transformers loads in one piece."""
    return raw_config.get("model_type") == "idefics3"


def is_loaded_in_parts(raw_config: dict[str, Any]) -> bool:
    """Whether it is a multimodal model whose language model is loaded by itself."""
    return raw_config.get("model_type") in WRAPPERS and not is_loaded_whole(raw_config)
