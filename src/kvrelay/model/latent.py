"""Attention that hands on a token's latent, in place of transformers' own, which makes every head's key and value."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kvrelay.kernels.latent import to_halves
from kvrelay.kernels.paged import Expansion, Scoring
from kvrelay.model.hook import Asked
from kvrelay.model.mixins import mix_in

EXPANSION = "kv_b_proj"
"""It is never called. Attention multiplies by its weight, which so can be neither quantized nor adapted."""


class LatentAttention(nn.Module):
    kvrelay_attend: Callable[[Tensor, Tensor, Tensor], Tensor]
    kvrelay_ask: Callable[[Asked], object]
    config: Any
    scaling: float
    """With YaRN's `mscale_all_dim` in it."""
    q_proj: nn.Module
    q_a_proj: nn.Module
    q_a_layernorm: nn.Module
    q_b_proj: nn.Module
    kv_a_proj_with_mqa: nn.Module
    kv_a_layernorm: nn.Module
    kv_b_proj: nn.Linear
    o_proj: nn.Module

    def forward(self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], **_: Any) -> Any:
        config, x = self.config, hidden_states[0]
        matrix = self.kv_b_proj.weight.unflatten(0, (-1, config.qk_nope_head_dim + config.v_head_dim))
        expansion = Expansion(matrix, config.qk_nope_head_dim, config.qk_rope_head_dim)
        self.kvrelay_ask(Asked(None, Scoring(self.scaling, expansion=expansion), len(matrix), 1, expansion.half_dim))

        cos, sin = (angles[0, :, None, : expansion.rotated_dim // 2] for angles in position_embeddings)
        q = self.q_proj(x) if config.q_lora_rank is None else self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
        plain, turning = q.unflatten(1, (len(matrix), -1)).split([expansion.key_dim, expansion.rotated_dim], dim=2)
        compressed, shared = self.kv_a_proj_with_mqa(x).split([expansion.rank, expansion.rotated_dim], dim=1)
        k, v = to_halves(self.kv_a_layernorm(compressed), self._rotate(shared[:, None], cos, sin)[:, 0])
        out = self.kvrelay_attend(torch.cat([plain, self._rotate(turning, cos, sin)], dim=2), k, v)
        return self.o_proj(out.flatten(1)[None]), None

    def _rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first, second = (x[..., 0::2], x[..., 1::2]) if self.config.rope_interleave else x.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def keep_latents(layer: nn.Module) -> None:
    for attention in layer.children():
        if hasattr(attention, EXPANSION):
            mix_in(attention, LatentAttention)
