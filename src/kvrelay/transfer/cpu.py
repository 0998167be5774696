"""Moves and checks pages of a cache in host memory."""

import ctypes
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from kvrelay.connector import KvCacheLayout
from kvrelay.kernels.checksum import bindings, weighted_sums
from kvrelay.pool.memory import populate_soon


def pin(address: int, size: int) -> Callable[[], None]:
    """Host memory needs no preparing."""
    return lambda: None


class CpuMover:
    """Page by page, so that each is still in the processor's cache for its second pass. Neither holds the GIL."""

    def __init__(self, layout: KvCacheLayout) -> None:
        self._spec = layout.spec
        self._pages: NDArray[np.uint8] = layout.region.tensor.numpy()
        populate_soon(layout.region.address, layout.region.num_pages * layout.region.stride_bytes)

    def save(self, pages: Sequence[int], seeds: Sequence[int], targets: Sequence[int] | None) -> None:
        for index, binding in enumerate(bindings(seeds, self._spec.num_kv_heads)):
            page = self._pages[pages[index]]
            self._stored(page)[:] = self._sums(page) + binding
            if targets:
                ctypes.memmove(targets[index], page.ctypes.data, page.size)

    def load(self, pages: Sequence[int], seeds: Sequence[int], sources: Sequence[int] | None) -> list[bool]:
        passed = []
        for index, binding in enumerate(bindings(seeds, self._spec.num_kv_heads)):
            page = self._pages[pages[index]]
            if sources:
                ctypes.memmove(page.ctypes.data, sources[index], page.size)
            passed.append(np.array_equal(self._stored(page), self._sums(page) + binding))
        return passed

    def _sums(self, page: NDArray[np.uint8]) -> NDArray[np.uint64]:
        return weighted_sums(page[: self._spec.kv_bytes], self._spec.num_kv_heads)

    def _stored(self, page: NDArray[np.uint8]) -> NDArray[np.uint64]:
        return page[self._spec.kv_bytes :].view(np.uint64)
