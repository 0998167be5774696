"""EAGLE-3: a Llama layer over several of the target's hidden states. Tensors are named as checkpoints name them."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP, LlamaRMSNorm, LlamaRotaryEmbedding

from kvrelay.errors import ConfigError
from kvrelay.model.drafts.eagle3_config import Eagle3Config
from kvrelay.model.drafts.head import DraftHead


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
        hidden = (normed if self._norm_before_residual else features) + attended
        output: Tensor = hidden + self.mlp(self.post_attention_layernorm(hidden))
        return output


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
