"""Half-precision matrix products. torch's own are several times slower where it emulates them, or for few tokens."""

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.kernels import native

_MIN_TOKENS_TO_WIDEN = 8
"""With fewer, converting the weights costs torch more than emulating the product does."""
_SLAB_WEIGHTS = 1 << 21
"""Widened at once. A whole output layer in float32 could take gigabytes."""
_MIN_TOKENS_FOR_AMX = 64
"""From here on arithmetic outweighs reading the weights, and torch uses the tile instructions that the kernel lacks."""


def is_emulated(dtype: torch.dtype) -> bool:
    return dtype != torch.bfloat16 or "avx512_bf16" not in native.processor_features()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows, width = weight.shape
    tokens = x.numel() // width
    library = native.library_for(x, weight)
    if library is None or not _suits_kernel(x, tokens, rows, width, bias):
        return linear_in_torch(x, weight, bias)
    x, out = x.contiguous(), x.new_empty((*x.shape[:-1], rows))
    pointers = (out.data_ptr(), x.data_ptr(), weight.data_ptr(), None if bias is None else bias.data_ptr())
    native.check(library.linear(*pointers, tokens, rows, width, native.TYPE_CODES[x.dtype], torch.get_num_threads()))
    return out


def linear_in_torch(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows, width = weight.shape
    if x.numel() < _MIN_TOKENS_TO_WIDEN * width or not is_emulated(x.dtype):
        return functional.linear(x, weight, bias)
    wide, out = x.float(), x.new_empty((*x.shape[:-1], rows))
    size = max(1, _SLAB_WEIGHTS // width)
    for slab in (slice(first, first + size) for first in range(0, rows, size)):
        out[..., slab] = functional.linear(wide, weight[slab].float(), None if bias is None else bias[slab].float())
    return out


def _suits_kernel(x: Tensor, tokens: int, rows: int, width: int, bias: Tensor | None) -> bool:
    if tokens >= _MIN_TOKENS_FOR_AMX and "amx_bf16" in native.processor_features() and not is_emulated(x.dtype):
        return False
    if bias is not None and not (bias.dtype == x.dtype and bias.shape == (rows,) and bias.is_contiguous()):
        return False
    return x.itemsize == 2 and x.shape[-1] == width and not (rows % native.LANES or width % (2 * native.LANES))
