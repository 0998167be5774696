"""Moves pages of a cache in which they are scattered, such as across one tensor for each layer.

Pages pass through a buffer on the cache's device, which has them in the stored order. A loaded page is read back from
where the model will read it, and that copy is the one that is checked.
"""

import ctypes
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvrelay.connector import KvCacheLayout, PageRef, Region
from kvrelay.errors import ConfigError
from kvrelay.kernels import native
from kvrelay.kernels.checksum import bindings, write_empty_page
from kvrelay.kernels.finite import BITS
from kvrelay.kernels.paged import upload
from kvrelay.kernels.strided import StridedCopy
from kvrelay.pool.memory import PageMover, StridedLayout, zero_each
from kvrelay.pool.transfer.cpu import CpuMover
from kvrelay.system.sizes import MIB

BUFFER_BYTES = 64 * MIB
_CACHED_BUFFER_BYTES = MIB
"""With the C kernel, calls are cheap, and a buffer this small stays in the processor's cache between its passes."""


class Batch(NamedTuple):
    """Pages of one layer group, and as many as a buffer holds."""

    group: int
    places: list[int]
    """In the lists that the mover was given."""

    def of(self, values: Sequence[Any]) -> list[Any]:
        return [values[place] for place in self.places]

    @property
    def rows(self) -> list[PageRef]:
        """The pages as a buffer's own mover knows them."""
        return [PageRef(self.group, 0, b"", row) for row in range(len(self.places))]


class PageBuffer:
    def __init__(self, layout: StridedLayout, size_bytes: int) -> None:
        self._spec = spec = layout.spec
        parts = [_parts(layout, group.layers) for group in spec.groups]
        self.size, self.device = max(1, size_bytes // spec.page_stride_bytes), parts[0][0].device
        pages = parts[0][0].new_zeros((self.size, spec.page_stride_bytes), dtype=torch.uint8)[:, : spec.page_bytes]
        self.layout = KvCacheLayout(spec, Region(pages.data_ptr(), spec.page_stride_bytes, self.size, pages))
        shape = (spec.num_kv_heads, 2 * spec.layers_per_page, spec.tokens_per_block, spec.head_dim)
        self._kv = pages[:, : spec.kv_bytes].view(parts[0][0].dtype).unflatten(1, shape)
        self._copies = [StridedCopy(each, self._kv) for each in parts]
        self._num_pages = [min(map(len, each)) for each in parts]

    def batches(self, refs: Sequence[PageRef]) -> Iterator[Batch]:
        for group, num_pages in enumerate(self._num_pages):
            places = [place for place, ref in enumerate(refs) if ref.group == group]
            if not all(0 <= refs[place].page < num_pages for place in places):  # the kernels would not notice
                raise IndexError(f"layer group {group} has only {num_pages} pages")
            for start in range(0, len(places), self.size):
                yield Batch(group, places[start : start + self.size])

    def gather(self, group: int, pages: Tensor) -> None:
        """The padding is zeroed, or it would hold what passed through before."""
        self._kv[: len(pages), :, 2 * len(self._spec.groups[group].layers) :] = 0
        self._copies[group](pages, to_cache=False)

    def scatter_and_read_back(self, group: int, pages: Tensor) -> None:
        self._copies[group](pages, to_cache=True)
        self._copies[group](pages, to_cache=False)

    def can_be_bypassed(self, group: int) -> bool:
        """By `load_directly`, which takes no padding."""
        spec = self._spec
        is_whole_vectors = spec.tokens_per_block * spec.head_dim * spec.item_bytes % (4 * native.LANES) == 0
        return bool(native.library()) and is_whole_vectors and spec.used_head_bytes(group) == spec.head_bytes

    def load_directly(self, group: int, pages: list[int], seeds: list[int], sources: list[int]) -> list[bool]:
        """On a CPU. It needs no lock, so that a load's lanes run side by side."""
        spec = self._spec
        sums, finite = self._copies[group].load_and_sum(pages, sources, BITS[spec.dtype])
        stored = b"".join(ctypes.string_at(each + spec.kv_bytes, spec.page_bytes - spec.kv_bytes) for each in sources)
        expected = sums.numpy().view(np.uint64) + bindings(seeds, spec.num_kv_heads)
        is_intact = (np.frombuffer(stored, np.uint64).reshape(expected.shape) == expected).all(1)
        return list(map(bool, is_intact & finite.numpy()))

    def zero(self, group: int, pages: Tensor) -> None:
        self._kv[: len(pages)] = 0
        self._copies[group](pages, to_cache=True)


class StridedMover(ABC):
    def __init__(self, buffer: PageBuffer, mover: PageMover) -> None:
        """`mover` works on the pages of `buffer`."""
        self._buffer, self._mover = buffer, mover

    def save(self, refs: Sequence[PageRef], seeds: Sequence[int], targets: Sequence[int] | None) -> None:
        assert targets is not None
        for batch in self._buffer.batches(refs):
            with self._buffer_in_use():
                self._buffer.gather(batch.group, self._pages(batch, refs))
                self._mover.save(batch.rows, batch.of(seeds), batch.of(targets))

    def load(self, refs: Sequence[PageRef], seeds: Sequence[int], sources: Sequence[int] | None) -> list[bool]:
        """A page that fails is zeroed, since its engine may count on finite values even in slots that it masks."""
        assert sources is not None
        batches = list(self._buffer.batches(refs))
        places = (place for batch in batches for place in batch.places)
        passed = dict(zip(places, self._load(batches, refs, seeds, sources), strict=True))
        failed = [ref for place, ref in enumerate(refs) if not passed[place]]
        for batch in self._buffer.batches(failed):
            with self._buffer_in_use():
                self._buffer.zero(batch.group, self._pages(batch, failed))
        return [passed[place] for place in range(len(refs))]

    def wipe(self, addresses: Sequence[int]) -> None:
        zero_each(addresses, self._buffer.layout.spec.page_bytes)

    def make_empty(self, address: int, seed: int) -> None:
        write_empty_page(self._buffer.layout.spec, address, seed)

    @abstractmethod
    def _load(
        self, batches: list[Batch], refs: Sequence[PageRef], seeds: Sequence[int], sources: Sequence[int]
    ) -> list[bool]:
        """The verdicts, batch after batch."""

    @abstractmethod
    def _buffer_in_use(self) -> AbstractContextManager[object]:
        """The block has the buffer to itself, and its work has ended when it does."""

    def _pages(self, batch: Batch, refs: Sequence[PageRef]) -> Tensor:
        return upload(torch.tensor([ref.page for ref in batch.of(refs)]), self._buffer.device)


class StridedCpuMover(StridedMover):
    def __init__(self, layout: StridedLayout) -> None:
        buffer = PageBuffer(layout, min(BUFFER_BYTES, _CACHED_BUFFER_BYTES) if native.library() else BUFFER_BYTES)
        super().__init__(buffer, CpuMover(buffer.layout))
        self._lock = threading.Lock()

    def _load(
        self, batches: list[Batch], refs: Sequence[PageRef], seeds: Sequence[int], sources: Sequence[int]
    ) -> list[bool]:
        passed: list[bool] = []
        for group, alike in groupby(batches, key=lambda batch: batch.group):
            if self._buffer.can_be_bypassed(group):
                whole = Batch(group, [place for batch in alike for place in batch.places])
                pages = [ref.page for ref in whole.of(refs)]
                passed += self._buffer.load_directly(group, pages, whole.of(seeds), whole.of(sources))
            else:
                passed += (each for batch in alike for each in self._load_through_buffer(batch, refs, seeds, sources))
        return passed

    def _load_through_buffer(
        self, batch: Batch, refs: Sequence[PageRef], seeds: Sequence[int], sources: Sequence[int]
    ) -> list[bool]:
        region, size = self._buffer.layout.region, self._buffer.layout.spec.page_bytes
        with self._lock:
            for row, source in enumerate(batch.of(sources)):
                ctypes.memmove(region.address + row * region.stride_bytes, source, size)
            self._buffer.scatter_and_read_back(batch.group, self._pages(batch, refs))
            return self._mover.load(batch.rows, batch.of(seeds), None)

    def _buffer_in_use(self) -> AbstractContextManager[object]:
        return self._lock


def _parts(layout: StridedLayout, layers: Sequence[int]) -> list[Tensor]:
    """Keys and values of each layer in turn, as [pages, heads, runs, tokens of a run, dim]."""
    spec, parts = layout.spec, []
    expected = ((spec.num_kv_heads, spec.tokens_per_block, spec.head_dim), getattr(torch, spec.dtype))
    for layer in layers:
        pair = [part.unsqueeze(2) if part.ndim == 4 else part for part in layout.layers.get(layer, ())]
        found = [((part.shape[1], part.shape[2:-1].numel(), part.shape[-1]), part.dtype) for part in pair]
        if found != [expected] * 2 or any(part.ndim != 5 for part in pair):
            raise ConfigError(f"layer {layer} needs keys and values whose pages are {expected}, but has {found}")
        parts += pair
    return parts
