"""Multi-token prediction as GLM-4.5 has it: one more decoder layer, stored after the model's last."""

import copy
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kvrelay.checkpoint.weights import is_kv_scale
from kvrelay.errors import ConfigError
from kvrelay.model.drafts.head import DraftHead

_MODEL_TYPES = ("glm4_moe",)
_COPIES_OF_THE_TARGETS = ("embed_tokens.weight", "shared_head.head.weight")
_OUTSIDE_THE_LAYER = {
    "enorm.weight": "enorm.weight",
    "hnorm.weight": "hnorm.weight",
    "eh_proj.weight": "eh_proj.weight",
    "shared_head.norm.weight": "norm.weight",
}


class MtpHead(DraftHead):
    def __init__(self, target: Any, attention: str) -> None:
        super().__init__(target, attention)
        config, decoder = copy.deepcopy(target.config), target.model
        config._attn_implementation = attention
        width, norm = config.hidden_size, type(decoder.norm)
        # The layer's settings are the target's, so they are in its fingerprint.
        self.tapped_layers, self.width, self.identity = (), width, json.dumps({"mode": "mtp"})
        self.enorm = norm(width, config.rms_norm_eps)
        self.hnorm = norm(width, config.rms_norm_eps)
        self.eh_proj = nn.Linear(2 * width, width, bias=False)
        self.layers = nn.ModuleList([type(decoder.layers[-1])(config, config.num_hidden_layers)])
        self.norm = norm(width, config.rms_norm_eps)

    def features(self, tapped: Sequence[Tensor], final: Tensor) -> Tensor:
        return final

    def forward(self, next_tokens: Tensor, features: Tensor, positions: Tensor) -> Tensor:
        embeds = self.target.get_input_embeddings()(next_tokens)
        joined = self.eh_proj(torch.cat([self.enorm(embeds), self.hnorm(features)], dim=-1))
        # A row stands at the position of its token, one past its features.
        rotation = self.target.model.rotary_emb(features, positions[None] + 1)
        output = self.layers[0](joined[None], position_embeddings=rotation, attention_mask=self._mask(features))
        hidden: Tensor = self.norm(output)[0]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.target.lm_head(hidden)
        return logits


def check_mtp_config(raw: dict[str, Any]) -> None:
    """Takes the model's config.json as it is, since transformers assumes a layer where the file names none."""
    count = raw.get("num_nextn_predict_layers") or raw.get("num_mtp_layers")
    if not count:
        raise ConfigError("the model has no MTP layer (num_nextn_predict_layers)")
    if count != 1:
        raise ConfigError(f"the model has {count} MTP layers; vanilla multi-layer MTP is not supported")
    if (model_type := raw.get("model_type")) not in _MODEL_TYPES:
        raise ConfigError(f"MTP is not supported for model_type {model_type!r}, only for {', '.join(_MODEL_TYPES)}")


def mtp_tensors(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors of a checkpoint's MTP layer, under the head's names."""
    return {
        _OUTSIDE_THE_LAYER.get(name, f"layers.0.{name}"): tensor
        for name, tensor in _stack_experts(stored).items()
        if name not in _COPIES_OF_THE_TARGETS and not is_kv_scale(name)
    }


def _stack_experts(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Checkpoints hold three matrices for each expert, and transformers two tensors for them all."""
    count = sum(name.startswith("mlp.experts.") and name.endswith(".down_proj.weight") for name in stored)
    if not count:
        return stored
    tensors = dict(stored)
    gate, up, down = (
        torch.stack([tensors.pop(f"mlp.experts.{expert}.{part}_proj.weight") for expert in range(count)])
        for part in ("gate", "up", "down")
    )
    return tensors | {"mlp.experts.gate_up_proj": torch.cat([gate, up], dim=1), "mlp.experts.down_proj": down}
