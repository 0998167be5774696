"""EAGLE-3: a Llama layer over several of the target's hidden states. Tensors are named as checkpoints name them."""

import copy
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP, LlamaRMSNorm, LlamaRotaryEmbedding

from kvrelay.checkpoint.architectures import check_attention
from kvrelay.checkpoint.rope import correct_rope
from kvrelay.errors import ConfigError
from kvrelay.model.drafts.head import DraftHead
from kvrelay.model.residual import Residual, hidden_states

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


class Eagle3Layer(nn.Module):
    """Its attention reads the next token's embedding and the features side by side."""

    def __init__(self, config: Eagle3Config, stored: Collection[str]) -> None:
        super().__init__()
        layer, width = config.layer, config.layer.hidden_size
        self.input_layernorm = LlamaRMSNorm(width, layer.rms_norm_eps)
        self.hidden_norm = LlamaRMSNorm(width, layer.rms_norm_eps)
        self.self_attn = LlamaAttention(layer, layer_idx=0)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(self.self_attn, name).out_features
            has_bias = layer.attention_bias or f"layers.0.self_attn.{name}.bias" in stored  # Qwen2 has no key for it
            setattr(self.self_attn, name, nn.Linear(2 * width, outputs, bias=has_bias))
        self.post_attention_layernorm = LlamaRMSNorm(width, layer.rms_norm_eps)
        self.mlp = LlamaMLP(layer)
        self._norm_before_residual = config.norm_before_residual

    def forward(self, embeds: Tensor, features: Tensor, rotation: tuple[Tensor, Tensor], mask: Tensor | None) -> Tensor:
        normed = self.hidden_norm(features)
        both = torch.cat([self.input_layernorm(embeds), normed], dim=-1)
        attended, _ = self.self_attn(hidden_states=both, position_embeddings=rotation, attention_mask=mask)
        hidden = hidden_states(Residual(normed if self._norm_before_residual else features, attended, None))
        return hidden_states(Residual(hidden, self.mlp(self.post_attention_layernorm(hidden)), None))


class Eagle3Head(DraftHead):
    d2t: Tensor | None
    """For each token of a reduced vocabulary, how much higher its id is in the target's."""

    def __init__(self, config: Eagle3Config, target: Any, attention: str, stored: Collection[str]) -> None:
        """The target lends its embedding and `lm_head`, unless `stored` names the head's own or they would not fit."""
        super().__init__(target, attention)
        layer, taps = config.layer, len(config.tapped_layers)
        width, target_width, eps = layer.hidden_size, target.config.get_text_config().hidden_size, layer.rms_norm_eps
        is_reduced = config.draft_vocab_size != layer.vocab_size
        has_embedding = "embed_tokens.weight" in stored or width != target_width
        has_lm_head = "lm_head.weight" in stored or width != target_width or is_reduced

        self.tapped_layers, self.width, self.identity = config.tapped_layers, width, config.identity
        self.embed_tokens = nn.Embedding(layer.vocab_size, width) if has_embedding else None
        self.input_norm = LlamaRMSNorm(taps * target_width, eps) if config.norm_before_fc else nn.Identity()
        self.fc_norm = nn.ModuleList(LlamaRMSNorm(target_width, eps) for _ in range(taps) if config.fc_norm)
        self.fc = nn.Linear(taps * target_width, width, bias="fc.bias" in stored)
        self.rotary_emb = LlamaRotaryEmbedding(layer)
        self.layers = nn.ModuleList([Eagle3Layer(config, stored)])
        self.norm = LlamaRMSNorm(width, eps)
        self.lm_head = nn.Linear(width, config.draft_vocab_size, bias=False) if has_lm_head else None
        self.register_buffer("d2t", torch.zeros(config.draft_vocab_size, dtype=torch.long) if is_reduced else None)
        self._norm_output = config.norm_output

    def features(self, tapped: Sequence[Tensor], final: Tensor) -> Tensor:
        joined = self.input_norm(torch.cat(list(tapped), dim=-1))
        if self.fc_norm:
            parts = joined.chunk(len(tapped), dim=-1)
            joined = torch.cat([norm(part) for norm, part in zip(self.fc_norm, parts, strict=True)], dim=-1)
        features: Tensor = self.fc(joined)
        return features

    def forward(self, next_tokens: Tensor, features: Tensor, positions: Tensor) -> Tensor:
        embeds = (self.embed_tokens or self.target.get_input_embeddings())(next_tokens)
        rotation = self.rotary_emb(features, positions[None])
        hidden: Tensor = self.layers[0](embeds[None], features[None], rotation, self._mask(features))[0]
        return self.norm(hidden) if self._norm_output else hidden

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = (self.lm_head or self.target.lm_head)(hidden if self._norm_output else self.norm(hidden))
        return logits

    def pick(self, hidden: Tensor) -> Tensor:
        picked = super().pick(hidden)
        return picked if self.d2t is None else picked + self.d2t[picked]


def eagle3_tensors(stored: dict[str, Tensor], config: Eagle3Config) -> dict[str, Tensor]:
    """A checkpoint's tensors under the head's names, less those that only training needs."""
    tensors = {
        name.replace("midlayer.", "layers.0."): tensor
        for name, tensor in stored.items()
        if name != "t2d" and not name.startswith("verifier_") and not name.endswith(".inv_freq")
    }
    if config.draft_vocab_size == config.layer.vocab_size:
        tensors.pop("d2t", None)
    elif "d2t" in tensors:
        _check_offsets(tensors["d2t"].flatten(), config.layer.vocab_size)
    return tensors


def _check_offsets(d2t: Tensor, vocab_size: int) -> None:
    """An id that the target lacks would stop the engine in the middle of some later step."""
    tokens = torch.arange(len(d2t)) + d2t
    if ((tokens < 0) | (tokens >= vocab_size)).any():
        raise ConfigError(f"d2t leads outside the model's {vocab_size} tokens; it must hold offsets, not ids")
