"""Vets a page that was loaded. A checksum shows only that its bytes are those that some server stored.

A server of version 0.1.0 could store KV that had overflowed, and left whatever was there before in the padding.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.core.layout import FP8, OPAQUE, STATE_DTYPE, CacheSpec, PageRef
from kvrelay.kernels import native
from kvrelay.kernels.paged import upload


class Bits(NamedTuple):
    """Of the floats in a 32-bit word. Adding 1 to an exponent carries into the sign only for infinity and NaN."""

    exponents: int
    lowest_bits: int
    signs: int


BITS = {
    "float32": Bits(0x7F80_0000, 0x0080_0000, 0x8000_0000),
    "bfloat16": Bits(0x7F80_7F80, 0x0080_0080, 0x8000_8000),
    "float16": Bits(0x7C00_7C00, 0x0400_0400, 0x8000_8000),
    FP8: Bits(0x7F7F_7F7F, 0x0101_0101, 0x8080_8080),  # its NaN has the fraction's bits set too
    OPAQUE: Bits(0, 0, 0),  # only the checksum can judge these
}


def vet_page(spec: CacheSpec, page: NDArray[np.uint8], group: int) -> bool:
    """Zero the padding of a page in host memory, and give whether its KV is finite."""
    heads, used = page[: spec.kv_bytes].view("<u4").reshape(spec.num_kv_heads, -1), spec.used_head_bytes(group) // 4
    heads[:, used:] = 0
    bits, library = BITS[spec.dtype_of(group)], native.library()
    if library and heads.size % native.LANES == 0:
        return bool(library.all_finite(heads.ctypes.data, heads.size, *bits))
    return not np.bitwise_or.reduce((heads & bits.exponents) + bits.lowest_bits, axis=None) & bits.signs


def vet_pages(spec: CacheSpec, memory: Tensor, refs: Sequence[PageRef]) -> Tensor:
    """The same for pages of `memory`, which is uint8 [pages, bytes] on any device. Gives bool [refs] there."""
    if memory.is_cpu:
        return torch.tensor([vet_page(spec, memory[ref.page].numpy(), ref.group) for ref in refs])
    return queue_vetting(spec, memory, *upload(torch.tensor(vetting_table(spec, refs)), memory.device)).all(1)


def vetting_table(spec: CacheSpec, refs: Sequence[PageRef]) -> list[list[int]]:
    """Three rows: the pages, the words in each one's heads before the padding, and whether it holds state."""
    used = [spec.used_head_bytes(group) // 4 for group in range(len(spec.groups))]
    return [
        [ref.page for ref in refs],
        [used[ref.group] for ref in refs],
        [int(ref.group in spec.state_groups) for ref in refs],
    ]


def queue_vetting(spec: CacheSpec, memory: Tensor, pages: Tensor, used_words: Tensor, is_state: Tensor) -> Tensor:
    """int32 [pages, heads], from the rows of a `vetting_table` that is on the GPU already."""
    from kvrelay.kernels.page_kernels import vet_heads  # CPU builds of torch come without Triton

    vet = partial(vet_heads, memory, pages, used_words, spec.num_kv_heads, spec.head_bytes // 4)
    is_finite = vet(BITS[spec.dtype])
    return vet(BITS[STATE_DTYPE]).where(is_state[:, None] > 0, is_finite) if spec.state_groups else is_finite
