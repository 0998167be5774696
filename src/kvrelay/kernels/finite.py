"""Vets a page that was loaded. A checksum shows only that its bytes are those that some server stored.

A server of version 0.1.0 could store KV that had overflowed, and left whatever was there before in the padding.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.core.layout import FP8, OPAQUE, CacheSpec, PageRef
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
    from kvrelay.kernels.page_kernels import scan  # CPU builds of torch come without Triton

    return scan("vet", spec, memory, upload(page_table(spec, refs), memory.device)).all(1)


def page_table(spec: CacheSpec, refs: Sequence[PageRef], seeds: Sequence[int] | None = None) -> Tensor:
    """What the GPU needs to know of pages, in four rows of int64.

    Those are each page, the words in each of its heads before the padding, whether it holds state, and its seed.
    """
    groups = range(len(spec.groups))
    by_group = np.array([[spec.used_head_bytes(each) // 4, each in spec.state_groups] for each in groups])
    table = np.zeros((4, len(refs)), np.int64)
    table[0], table[1:3] = [ref.page for ref in refs], by_group[[ref.group for ref in refs]].T
    table[3] = np.array(seeds or 0, np.uint64).view(np.int64)
    return torch.from_numpy(table)
