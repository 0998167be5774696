"""Half-precision matrix products, computed in float32: several times faster than torch's emulation of them."""

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.kernels import native

_HALF_TYPES = (torch.bfloat16, torch.float16)
_MIN_TOKENS_TO_WIDEN = 8
"""With fewer, converting the weights costs torch more than emulating the product does."""
_SLAB_WEIGHTS = 1 << 21
"""Widened at once. A whole output layer in float32 could take gigabytes."""


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows, width = weight.shape
    tokens = x.numel() // width
    library = None if torch.compiler.is_compiling() else native.library()
    if library is None or tokens > native.max_tokens() or not _suits_kernel(x, weight, bias):
        return linear_in_torch(x, weight, bias)
    x, out = x.contiguous(), x.new_empty((*x.shape[:-1], rows))
    pointers = (out.data_ptr(), x.data_ptr(), weight.data_ptr(), None if bias is None else bias.data_ptr())
    native.check(library.linear(*pointers, tokens, rows, width, native.TYPE_CODES[x.dtype], torch.get_num_threads()))
    return out


def linear_in_torch(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows, width = weight.shape
    if x.numel() < _MIN_TOKENS_TO_WIDEN * width:
        return functional.linear(x, weight, bias)
    wide, out = x.float(), x.new_empty((*x.shape[:-1], rows))
    size = max(1, _SLAB_WEIGHTS // width)
    for slab in (slice(first, first + size) for first in range(0, rows, size)):
        out[..., slab] = functional.linear(wide, weight[slab].float(), None if bias is None else bias[slab].float())
    return out


def _suits_kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    (rows, width), dtype = weight.shape, weight.dtype
    if bias is not None and not (bias.dtype == dtype and bias.shape == (rows,) and bias.is_contiguous()):
        return False
    is_plain = x.is_cpu and weight.is_cpu and weight.is_contiguous() and not x.requires_grad
    return (
        is_plain and x.dtype == dtype and dtype in _HALF_TYPES and x.shape[-1] == width and not (rows % 8 or width % 16)
    )
