"""Matrix products on the CPU. torch's own are several times slower where it emulates them, or for few tokens."""

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.kernels import native

_MIN_TOKENS_TO_WIDEN = 8
"""With fewer, converting the weights costs torch more than emulating the product does."""
_SLAB_WEIGHTS = 1 << 21
"""Widened at once. A whole output layer in float32 could take gigabytes."""
_MANY_TOKENS = 64
"""From here on arithmetic outweighs reading the weights, and torch is faster in float32, or with tile instructions."""


def is_emulated(dtype: torch.dtype) -> bool:
    return dtype != torch.bfloat16 or "avx512_bf16" not in native.processor_features()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows, width = weight.shape
    tokens = x.numel() // width
    library = native.library_for(x, weight)
    if library is None or not (
        x.shape[-1] == width and is_faster_in_kernel(tokens, x.dtype) and fits_kernel(weight, bias)
    ):
        return linear_in_torch(x, weight, bias)
    x, out = x.contiguous(), x.new_empty((*x.shape[:-1], rows))
    pointers = (out.data_ptr(), x.data_ptr(), weight.data_ptr(), None if bias is None else bias.data_ptr())
    native.check(library.linear(*pointers, tokens, rows, width, native.TYPE_CODES[x.dtype], torch.get_num_threads()))
    return out


def linear_in_torch(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows, width = weight.shape
    if x.numel() < _MIN_TOKENS_TO_WIDEN * width or x.dtype == torch.float32 or not is_emulated(x.dtype):
        return functional.linear(x, weight, bias)
    wide, out = x.float(), x.new_empty((*x.shape[:-1], rows))
    size = max(1, _SLAB_WEIGHTS // width)
    for slab in (slice(first, first + size) for first in range(0, rows, size)):
        out[..., slab] = functional.linear(wide, weight[slab].float(), None if bias is None else bias[slab].float())
    return out


def is_faster_in_kernel(tokens: int, dtype: torch.dtype) -> bool:
    has_tiles = "amx_bf16" in native.processor_features() and not is_emulated(dtype)
    return tokens < _MANY_TOKENS or not (dtype == torch.float32 or has_tiles)


def fits_kernel(weight: Tensor, bias: Tensor | None) -> bool:
    rows, width = weight.shape
    if bias is not None and not (bias.dtype == weight.dtype and bias.shape == (rows,) and bias.is_contiguous()):
        return False
    return weight.is_contiguous() and not (rows % native.LANES or width % (2 * native.LANES))
