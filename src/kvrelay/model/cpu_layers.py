"""Attention and MLP modules that take fewer calls on the CPU, where the calls would otherwise be half of a decode step.

They hold the same weights under the same names, so sharding and adapters work on them as on transformers' own.
"""

from typing import Any

import torch
from torch import Tensor, nn

from kvrelay.kernels import native
from kvrelay.kernels.paged import Scoring
from kvrelay.model import hook
from kvrelay.model.architectures import is_like_llama
from kvrelay.model.mixins import mix_in


class _ShortAttention(nn.Module):
    head_dim: int
    scaling: float
    kvrelay_ticket: Tensor
    q_proj: nn.Linear
    k_proj: nn.Linear
    v_proj: nn.Linear
    o_proj: nn.Linear

    def forward(self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], **others: Any) -> Any:
        hook.refuse_unknown(others)
        shape = (hidden_states.shape[1], -1, self.head_dim)
        q, k, v = (part.forward(hidden_states).view(shape) for part in (self.q_proj, self.k_proj, self.v_proj))
        if "q_norm" in self._modules:
            q, k = self.get_submodule("q_norm").forward(q), self.get_submodule("k_norm").forward(k)
        rotate(q, *position_embeddings)
        rotate(k, *position_embeddings)
        out = hook.attend(self.kvrelay_ticket, q, k, v, vars(self).get("sliding_window"), Scoring(self.scaling))
        return self.o_proj.forward(out.view(1, shape[0], -1)), None


class _ShortMlp(nn.Module):
    gate_proj: nn.Linear
    up_proj: nn.Linear
    down_proj: nn.Linear

    def forward(self, x: Tensor) -> Tensor:
        gate = nn.functional.silu(self.gate_proj.forward(x), inplace=True)
        return self.down_proj.forward(gate.mul_(self.up_proj.forward(x)))


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    """In place. `x` is [tokens, heads, dim], and the others are [1, tokens, dim]."""
    library, (tokens, heads, dim) = native.library(), x.shape
    assert library is not None
    assert all(part.is_contiguous() and part.dtype == x.dtype for part in (x, cos, sin))
    assert cos.numel() == sin.numel() == tokens * dim
    sizes = (tokens, heads, dim, native.TYPE_CODES[x.dtype], torch.get_num_threads())
    library.rotate(x.data_ptr(), cos.data_ptr(), sin.data_ptr(), *sizes)


def shorten_layers(model: Any) -> None:
    if not is_like_llama(model) or native.library() is None:
        return
    for layer in model.layers:
        if layer.self_attn.head_dim % (2 * native.LANES) == 0:
            mix_in(layer.self_attn, _ShortAttention)
        if model.config.hidden_act == "silu":
            mix_in(layer.mlp, _ShortMlp)
