"""Reads the config.json of an EAGLE-3 head, in the spellings of the tools that train them."""

import copy
import json
from dataclasses import dataclass
from typing import Any

from transformers import LlamaConfig

from kvrelay.errors import ConfigError
from kvrelay.model.architectures import check_attention
from kvrelay.model.rope import correct_rope

_LABELS = ("llama", "phi3", "qwen2", "qwen3")
"""Trainers copy `model_type` from the target, and build a Llama layer all the same. Its tensors show any other."""
_TAPS = "eagle_aux_hidden_state_layer_ids"
_NORM_OPTIONS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
_KV_SHAPING_KEYS = ("head_dim", "max_position_embeddings", "rms_norm_eps", "rope_parameters")


@dataclass(frozen=True)
class Eagle3Config:
    layer: Any
    """A `LlamaConfig`, whatever the target's architecture."""
    tapped_layers: tuple[int, ...]
    draft_vocab_size: int
    norm_before_residual: bool
    norm_before_fc: bool
    fc_norm: bool
    norm_output: bool

    @property
    def identity(self) -> str:
        layer = {key: getattr(self.layer, key) for key in _KV_SHAPING_KEYS}
        norms = {key: getattr(self, key) for key in _NORM_OPTIONS}
        return json.dumps({"mode": "eagle3", "taps": self.tapped_layers, **layer, **norms}, sort_keys=True)


def layer_section(raw: dict[str, Any]) -> dict[str, Any]:
    """The speculators library nests the keys that other tools put at the top."""
    return dict(raw.get("transformer_layer_config") or raw)


def read_eagle3_config(raw: dict[str, Any], target: Any, attention: str) -> Eagle3Config:
    """`target` is the target's config."""
    options = {"norm_before_residual": "speculators_model_type" in raw, **raw, **(raw.get("eagle_config") or {})}
    options["norm_output"] = options.get("norm_output") or options.get("return_hidden_post_norm")
    if not options.get("use_aux_hidden_state", True):
        raise ConfigError("a head that taps no layers (use_aux_hidden_state: false) is not supported")
    layer = _read_layer(layer_section(raw), attention)
    _check_fit(layer, raw.get("target_hidden_size") or layer.hidden_size, target)
    taps = _tapped_layers(raw, target.num_hidden_layers)
    norms = {key: bool(options.get(key)) for key in _NORM_OPTIONS}
    return Eagle3Config(layer, taps, raw.get("draft_vocab_size") or layer.vocab_size, **norms)


def _read_layer(section: dict[str, Any], attention: str) -> Any:
    if (model_type := section.get("model_type")) not in _LABELS:
        raise ConfigError(f"a head of model_type {model_type!r} is not supported, only {', '.join(_LABELS)}")
    if section.get("use_sliding_window") or "sliding_attention" in (section.get("layer_types") or ()):
        raise ConfigError("a head with a sliding window is not supported")
    section = section | {"model_type": "llama"}
    check_attention(section)
    try:
        layer = _llama_config(section, attention)
    except Exception as error:  # transformers' validators raise many kinds
        raise ConfigError(f"config.json is not valid: {error}") from error
    correct_rope(layer, section)
    return layer


def _llama_config(section: dict[str, Any], attention: str) -> Any:
    """transformers wants a width that is a multiple of the heads, though the layer works with any."""
    width, heads = section["hidden_size"], section["num_attention_heads"]
    head_dim = section.get("head_dim") or width // heads
    fitting = copy.deepcopy(section) | {"hidden_size": heads * head_dim, "head_dim": head_dim}
    layer = LlamaConfig.from_dict(fitting, attn_implementation=attention)
    layer.hidden_size = width
    return layer


def _check_fit(layer: Any, target_width: int, target: Any) -> None:
    if (target_width, layer.vocab_size) != (target.hidden_size, target.vocab_size):
        raise ConfigError(
            f"it is for a model of width {target_width} with {layer.vocab_size} tokens, "
            f"and this one has width {target.hidden_size} and {target.vocab_size} tokens"
        )
    head_dim = getattr(target, "head_dim", None) or target.hidden_size // target.num_attention_heads
    if (layer.num_key_value_heads, layer.head_dim) != (target.num_key_value_heads, head_dim):
        raise ConfigError(
            f"it has {layer.num_key_value_heads} KV heads of size {layer.head_dim} and the model has "
            f"{target.num_key_value_heads} of size {head_dim}; they must agree, as their KV shares pages"
        )


def _tapped_layers(raw: dict[str, Any], depth: int) -> tuple[int, ...]:
    """One key has two meanings. At the top (speculators) it counts layers' inputs, and nested (SpecForge) outputs."""
    if raw.get(_TAPS):
        taps = tuple(raw[_TAPS])
    elif outputs := (raw.get("eagle_config") or {}).get(_TAPS):
        taps = tuple(layer + 1 for layer in outputs)
    else:
        taps = (2, depth // 2, depth - 3)
    if not all(isinstance(tap, int) and 0 <= tap < depth for tap in taps):
        raise ConfigError(
            f"it taps the inputs of layers {list(taps)} ({_TAPS}), and the model has layers 0 to {depth - 1}"
        )
    return taps
