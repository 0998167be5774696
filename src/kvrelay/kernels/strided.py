"""Copies pages between an engine's own tensors and the stored order.

A *part* is one layer's keys, or its values. A page of a large model has over a hundred, and one call of torch for each
would take longer than the bytes do, so a kernel copies together all parts that have the same strides.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay.kernels import native
from kvrelay.kernels.checksum import multipliers
from kvrelay.kernels.finite import Bits

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_WIDEST_LOAD_BYTES = 16


class Geometry(NamedTuple):
    """In items. A block's tokens come in `runs` of equal length, since an engine may split its blocks."""

    heads: int
    runs: int
    tokens: int
    dim: int
    page_stride: int
    head_stride: int
    run_stride: int
    token_stride: int
    dim_stride: int
    packed_page_stride: int
    packed_head_stride: int


class StridedCopy:
    def __init__(self, parts: Sequence[Tensor], packed: Tensor) -> None:
        """Each part is [pages, heads, runs, tokens, dim]. `packed` is [rows, heads, parts, tokens of a block, dim]."""
        self._parts = [part.view(_INTEGERS[part.itemsize]) for part in parts]
        self._packed = packed.view(_INTEGERS[packed.itemsize])
        by_geometry: dict[Geometry, dict[int, Tensor]] = {}
        for slot, part in enumerate(self._parts):
            by_geometry.setdefault(Geometry(*part.shape[1:], *part.stride(), *packed.stride()[:2]), {})[slot] = part
        self._alike = [_AlikeParts(each, self._packed, geometry) for geometry, each in by_geometry.items()]

    def __call__(self, pages: Tensor, *, to_cache: bool) -> None:
        """Between these pages and the first rows of `packed`. `pages` is int64, on their device, and is trusted."""
        if not pages.is_cpu or native.library():
            for parts in self._alike:
                parts.copy(pages, to_cache)
            return
        for slot, part in enumerate(self._parts):
            packed = self._packed[: len(pages), :, slot].unflatten(2, part.shape[2:4])
            if to_cache:
                part[pages] = packed
            else:
                packed.copy_(part[pages])

    def load_and_sum(self, pages: Sequence[int], sources: Sequence[int], bits: Bits) -> tuple[Tensor, Tensor]:
        """From packed pages at `sources`, in one pass of the C kernel, and without `packed`.

        Gives the `weighted_sums` [pages, heads] of what the cache now holds, and whether each page is finite.
        """
        places, addresses = torch.tensor(pages, device="cpu"), torch.tensor(sources, device="cpu")
        sums, finite = places.new_zeros((len(pages), self._packed.shape[1])), torch.ones_like(places, dtype=torch.bool)
        for parts in self._alike:
            parts.load(places, addresses, sums, finite, bits)
        return sums, finite


class _AlikeParts:
    def __init__(self, by_slot: dict[int, Tensor], packed: Tensor, geometry: Geometry) -> None:
        self._first, self._packed, self._geometry = next(iter(by_slot.values())), packed, geometry
        starts = [(part.data_ptr() - self._first.data_ptr()) // packed.itemsize for part in by_slot.values()]
        slots = [slot * packed.stride(2) for slot in by_slot]
        self._offsets = torch.tensor([starts, slots], device=packed.device).T.contiguous()
        self._alignment = math.gcd(_WIDEST_LOAD_BYTES, *starts, *slots)
        self._geometry_for_c = torch.tensor(geometry, device="cpu")

    def copy(self, pages: Tensor, to_cache: bool) -> None:
        tensors = (self._first, self._packed, self._offsets, pages)
        if pages.is_cpu and (library := native.library()):
            addresses = (tensor.data_ptr() for tensor in (*tensors, self._geometry_for_c))
            library.copy_strided(*addresses, len(self._offsets), len(pages), self._packed.itemsize, to_cache)
        else:
            from kvrelay.kernels.page_kernels import copy_strided  # CPU builds of torch come without Triton

            copy_strided(*tensors, self._geometry, self._alignment, to_cache)

    def load(self, pages: Tensor, sources: Tensor, sums: Tensor, finite: Tensor, bits: Bits) -> None:
        library, item = native.library(), self._packed.itemsize
        assert library is not None
        factors = multipliers(self._geometry.packed_head_stride * item // 4).ctypes.data
        inputs = (tensor.data_ptr() for tensor in (self._first, sources, self._offsets, pages, self._geometry_for_c))
        sizes = (len(self._offsets), len(pages), item)
        native.check(library.load_strided(*inputs, factors, sums.data_ptr(), finite.data_ptr(), *sizes, *bits))
