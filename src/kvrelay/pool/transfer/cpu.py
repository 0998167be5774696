"""Moves and checks pages of a cache in host memory."""

import ctypes
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvrelay.connector import KvCacheLayout, PageRef
from kvrelay.kernels.checksum import bindings, weighted_sums, write_empty_page
from kvrelay.kernels.finite import vet_page
from kvrelay.pool.layerwise import Addresses, Wait
from kvrelay.pool.memory import populate_soon, zero_each
from kvrelay.system.memory import available_memory


class CpuMover:
    """Page by page, so that each is still in the processor's cache for its second pass. Neither holds the GIL."""

    def __init__(self, layout: KvCacheLayout) -> None:
        self._spec = layout.spec
        self._pages: NDArray[np.uint8] = layout.region.tensor.numpy()
        # Pages are handed out from the first on. The checks of other sizes took this memory for free, so leave most.
        region = layout.region
        populate_soon(region.address, min(region.num_pages * region.stride_bytes, available_memory() // 4))

    def save(self, refs: Sequence[PageRef], seeds: Sequence[int], targets: Sequence[int] | None) -> None:
        for index, binding in enumerate(bindings(seeds, self._spec.num_kv_heads)):
            page = self._pages[refs[index].page]
            self._stored(page)[:] = self._sums(page) + binding
            if targets:
                ctypes.memmove(targets[index], page.ctypes.data, page.size)

    def load(self, refs: Sequence[PageRef], seeds: Sequence[int], sources: Sequence[int] | None) -> list[bool]:
        passed = []
        for index, binding in enumerate(bindings(seeds, self._spec.num_kv_heads)):
            page = self._pages[refs[index].page]
            if sources:
                ctypes.memmove(page.ctypes.data, sources[index], page.size)
            is_intact = np.array_equal(self._stored(page), self._sums(page) + binding)
            passed.append(is_intact and vet_page(self._spec, page, refs[index].group))
        return passed

    def queue_pieces(self, targets: Addresses, sources: Addresses, sizes: Addresses) -> Wait:
        """They are copied only when they are waited for, so that they are fresh in the processor's cache."""
        pieces = zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True)
        return lambda: [ctypes.memmove(*piece) for piece in pieces]

    def wipe(self, addresses: Sequence[int]) -> None:
        zero_each(addresses, self._spec.page_bytes)

    def make_empty(self, address: int, seed: int) -> None:
        write_empty_page(self._spec, address, seed)

    def _sums(self, page: NDArray[np.uint8]) -> NDArray[np.uint64]:
        return weighted_sums(page[: self._spec.kv_bytes], self._spec.num_kv_heads)

    def _stored(self, page: NDArray[np.uint8]) -> NDArray[np.uint64]:
        return page[self._spec.kv_bytes :].view(np.uint64)
