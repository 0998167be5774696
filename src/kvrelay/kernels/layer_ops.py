"""What lies between a layer's products on the GPU, each in one kernel. They take a product in parts: see `products`."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from kvrelay.core.layout import ceil_div, next_power_of_2
from kvrelay.kernels import layer_kernels as kernels
from kvrelay.kernels import overlap

_HEADS_AT_ONCE = 8
_FEW_TOKENS = 8
"""Up to here each head gets a warp of its own, which then waits for no other."""


class Norm(NamedTuple):
    """By the root of the mean square."""

    weight: Tensor
    eps: float
    offset: float
    """Added to the weight."""


def add_and_norm(x: Tensor, update: Tensor | None, update_norm: Norm | None, norm: Norm) -> tuple[Tensor, Tensor]:
    """`x` plus `update`, and that normed. `update` is in parts, and is normed first if `update_norm` is given."""
    x, width = x.contiguous(), x.shape[-1]
    total, out, padded = (
        x if update is None else torch.empty_like(x),
        torch.empty_like(x),
        next_power_of_2(width),
    )
    parts, strides = (0, (0, 0)) if update is None else (len(update), update.stride()[:2])
    kernels.add_and_norm[(x.numel() // width,)](
        x, update, update_norm.weight if update_norm else None, norm.weight, total, out, *strides, norm.eps,
        parts, width, padded, norm.offset, num_warps=min(16, max(1, padded // 256)), **overlap.options(x.device),
    )  # fmt: skip
    return total, out


def split_and_rotate(
    qkv: Tensor, heads: int, dim: int, angles: tuple[Tensor, Tensor], norms: tuple[Norm, Norm] | None
) -> list[Tensor]:
    """Queries, keys and values as [tokens, heads, dim], from their one product in parts.

    `angles` are the cosines and the sines, [tokens, pairs that turn], in contiguous rows.
    `norms` are for queries and for keys.
    """
    (parts, tokens, width), (cos, sin) = qkv.shape, angles
    kv_heads, pairs, out = (width // dim - heads) // 2, cos.shape[1], cos.new_empty(tokens * width)
    q_weight, k_weight, eps, offset = (norms[0].weight, *norms[1]) if norms else (None, None, 0.0, 0.0)
    at_once, warps = (1, 1) if tokens <= _FEW_TOKENS else (_HEADS_AT_ONCE, 2)
    kernels.split_and_rotate[tokens, ceil_div(width // dim, at_once)](
        qkv.contiguous(), cos, sin, q_weight, k_weight, out, tokens, cos.stride(0), eps,
        parts, heads, kv_heads, dim, at_once, pairs, next_power_of_2(pairs),
        next_power_of_2(max(1, dim - 2 * pairs)), offset, num_warps=warps, **overlap.options(qkv.device),
    )  # fmt: skip
    sizes = [tokens * count * dim for count in (heads, kv_heads, kv_heads)]
    return [part.view(tokens, -1, dim) for part in out.split_with_sizes(sizes)]


def choose_experts(logits: Tensor, dtype: torch.dtype, choices: int, *, normalize: bool) -> tuple[Tensor, Tensor]:
    """The shares of a softmax, and the experts with the largest, [tokens, choices]. `logits` are in parts."""
    parts, tokens, experts = logits.shape
    scales, chosen = (logits.new_empty((tokens, choices), dtype=each) for each in (torch.float32, torch.int32))
    kernels.choose_experts[(tokens,)](
        logits, chosen, scales, logits.stride(0), getattr(tl, str(dtype).removeprefix("torch.")), parts, experts,
        next_power_of_2(experts), choices, normalize, num_warps=1, **overlap.options(logits.device),
    )  # fmt: skip
    return scales, chosen
