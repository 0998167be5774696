"""Attention by cuDNN: of a long chunk over the keys well behind it, and of a prompt's first chunk over itself.

On Hopper cuDNN is much faster than Triton at this. But it builds a plan for every new shape, which takes longer
than a step, so the work is cut into a few fixed shapes and merged by log-sum-exp.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.core.layout import next_power_of_2
from kvrelay.kernels.attention_kernels import fold
from kvrelay.kernels.overlap import is_hopper_or_later
from kvrelay.kernels.paged import Span

SLAB_TOKENS = 2048
PIECE_KEYS = (8192, 4096, 2048)
OPENING_TOKENS = 8192


class Slab(NamedTuple):
    """Queries `start` to `end` of a span, and how many leading keys cuDNN takes for them."""

    start: int
    end: int
    num_keys: int


def supports(q: Tensor) -> bool:
    suits = q.dtype != torch.float32 and q.shape[2] in (64, 128, 256)
    return suits and is_hopper_or_later(q.device) and bool(torch.backends.cudnn.is_available())


def is_opening(span: Span) -> bool:
    """Whether it begins its prompt, and is long enough to be worth padding."""
    return span.position == 0 and OPENING_TOKENS - SLAB_TOKENS // 2 < span.num_tokens <= OPENING_TOKENS


def attend_opening(q: Tensor, k: Tensor, v: Tensor, scale: float, value_scale: float | None) -> Tensor:
    """All are [tokens, heads, dim]."""
    padded = (_padded(part, OPENING_TOKENS) for part in (q, k, v))
    return _attend(*padded, scale=scale, value_scale=value_scale, is_causal=True)[0][0].transpose(0, 1)[: len(q)]


def slabs(span: Span) -> list[Slab]:
    cut = []
    for start in range(0, span.num_tokens, SLAB_TOKENS):
        end = min(span.num_tokens, start + SLAB_TOKENS)
        is_worth_padding = end - start > SLAB_TOKENS // 2
        keys_behind = (span.position + start) // PIECE_KEYS[-1] * PIECE_KEYS[-1]
        cut.append(Slab(start, end, keys_behind if is_worth_padding else 0))
    return cut


def num_keys(span: Span) -> int:
    return max(slab.num_keys for slab in slabs(span))


def add(
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    span: Span,
    scale: float,
    value_scale: float | None,
) -> None:
    """Fold each slab's leading keys into `out` and `lse`, which cover the rest. All are [tokens, heads, ...]."""
    _, heads, dim = q.shape
    for start, end, slab_keys in slabs(span):
        queries = _padded(q[start:end], SLAB_TOKENS) if slab_keys else q
        for piece in _pieces(slab_keys):
            more, more_lse = _attend(queries, keys[piece], values[piece], scale=scale, value_scale=value_scale)
            strides = (more.stride(2), more.stride(1), more_lse.stride(1))
            fold[(end - start,)](out[start:], lse[start:], more, more_lse, *strides, heads, next_power_of_2(heads), dim)


def _padded(tensor: Tensor, tokens: int) -> Tensor:
    return tensor if len(tensor) == tokens else functional.pad(tensor, (0, 0, 0, 0, 0, tokens - len(tensor)))


def _attend(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, value_scale: float | None, is_causal: bool = False
) -> tuple[Tensor, Tensor]:
    """Gives [1, heads, tokens, dim] and its log-sum-exp. The public function does not return the latter."""
    q, k, v = (tensor[None].transpose(1, 2) for tensor in (q, k, v))
    out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, is_causal, scale=scale)
    return out if value_scale in (None, 1) else out.mul_(value_scale), lse


def _pieces(keys: int) -> Iterator[slice]:
    start = 0
    for size in PIECE_KEYS:
        while start + size <= keys:
            yield slice(start, start + size)
            start += size
