"""What the config of a Gemma 4 language model says about each of its layers."""

from typing import Any, NamedTuple

from kvrelay.errors import ConfigError

MODEL_TYPE = "gemma4_text"
_FULL, _SLIDING = "full_attention", "sliding_attention"
_PERIOD = 6
_DEFAULTS: dict[str, Any] = {
    "num_hidden_layers": 30,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "sliding_window": 512,
    "vocab_size": 262144,
    "vocab_size_per_layer_input": 262144,
    "hidden_size_per_layer_input": 256,
}


class Layer(NamedTuple):
    window: int | None
    kv_heads: int
    head_dim: int
    has_own_kv: bool
    """If not, it attends to that of the last layer of its type that has."""


def read_layers(decoder: dict[str, Any]) -> list[Layer]:
    """As transformers reads them. It saves `per_layer_config` in place of the published keys for the full layers."""
    config = _DEFAULTS | decoder
    kinds, of_full = _layer_types(config), {"head_dim": config["global_head_dim"]}
    if config.get("attention_k_eq_v") and config.get("num_global_key_value_heads"):
        of_full["num_key_value_heads"] = config["num_global_key_value_heads"]
    stated = config.get("per_layer_config", {index: of_full for index, kind in enumerate(kinds) if kind == _FULL})
    changes = {int(index): values for index, values in (stated or {}).items()}
    num_own, layers = len(kinds) - config.get("num_kv_shared_layers", 0), []
    for index, kind in enumerate(kinds):
        own = config | changes.get(index, {})
        window = own["sliding_window"] if kind == _SLIDING else None
        layers.append(Layer(window, own["num_key_value_heads"], own["head_dim"], index < num_own))
    return layers


def check_gemma4(decoder: dict[str, Any]) -> None:
    config = _DEFAULTS | decoder
    for changes in (config.get("per_layer_config") or {}).values():
        if others := changes.keys() - {"head_dim", "num_key_value_heads"}:
            raise ConfigError(f"{min(others)} is not supported in per_layer_config")
    layers = read_layers(decoder)
    if layers[-1].window:  # transformers would drop its window
        raise ConfigError(f"these layer_types are not supported: the last layer of {MODEL_TYPE} must have {_FULL}")
    if {layer.window for layer in layers} != {layer.window for layer in layers if layer.has_own_kv}:
        raise ConfigError("num_kv_shared_layers leaves no layer of some type to make the KV that it shares")
    if config["hidden_size_per_layer_input"] and config["vocab_size_per_layer_input"] < config["vocab_size"]:
        raise ConfigError("a vocab_size_per_layer_input below vocab_size is not supported")


def _layer_types(config: dict[str, Any]) -> list[str]:
    count = config["num_hidden_layers"]
    usual = [_SLIDING if (index + 1) % _PERIOD else _FULL for index in range(count - 1)]
    return config.get("layer_types") or [*usual, _FULL]
