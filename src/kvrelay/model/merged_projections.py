"""Attention that makes queries, keys and values in one product, for compiled layers on a GPU.

Alone, the products for keys and values are too small to use the memory's bandwidth.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from kvrelay.checkpoint.architectures import is_like_llama
from kvrelay.kernels.paged import Scoring
from kvrelay.model import hook
from kvrelay.model.mixins import mix_in


class _MergedAttention(nn.Module):
    head_dim: int
    scaling: float
    sliding_window: int | None
    kvrelay_layer_handle: Tensor
    qkv_weight: Tensor
    qkv_bias: Tensor | None
    qkv_heads: list[int]
    q_norm: nn.Module
    k_norm: nn.Module
    o_proj: nn.Linear

    def forward(self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], **others: Any) -> Any:
        hook.refuse_unknown(others)
        merged = nn.functional.linear(hidden_states, self.qkv_weight, self.qkv_bias)
        q, k, v = merged.unflatten(2, (-1, self.head_dim)).split_with_sizes(self.qkv_heads, dim=2)
        if hasattr(self, "q_norm"):
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = apply_rotary_pos_emb(q, k, *position_embeddings, unsqueeze_dim=2)
        window = getattr(self, "sliding_window", None)
        out = hook.attend_opaquely(self.kvrelay_layer_handle, q[0], k[0], v[0], window, Scoring(self.scaling))
        return self.o_proj(out.flatten(1)[None]), None


def merge_projections(model: Any) -> None:
    """The projections are no longer called, so this is not for a model with adapters."""
    for layer in model.layers if is_like_llama(model) else ():
        attention = layer.self_attn
        parts = (attention.q_proj, attention.k_proj, attention.v_proj)
        attention.register_buffer("qkv_weight", _join([part.weight for part in parts]), persistent=False)
        biases = None if parts[0].bias is None else _join([part.bias for part in parts])
        attention.register_buffer("qkv_bias", biases, persistent=False)
        attention.qkv_heads = [part.out_features // attention.head_dim for part in parts]
        mix_in(attention, _MergedAttention)


def _join(parameters: list[Tensor]) -> Tensor:
    """They become views of the result, so that it takes no more memory."""
    joined = torch.cat([parameter.detach() for parameter in parameters])
    for parameter, rows in zip(parameters, joined.split_with_sizes([len(each) for each in parameters]), strict=True):
        parameter.data = rows
    return joined
