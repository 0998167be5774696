"""Moves pages of a cache in which they are scattered, such as across one tensor for each layer."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import compress
from typing import Protocol

import torch
from torch import Tensor

from kvrelay.connector import KvCacheLayout, PageRef, Region
from kvrelay.errors import ConfigError
from kvrelay.pool.memory import PageMover, StridedLayout
from kvrelay.system.sizes import MIB

_BUFFER_BYTES = 64 * MIB


class PageMajorMover(PageMover, Protocol):
    def copy_in(self, pages: Sequence[int], sources: Sequence[int]) -> None:
        """With no check."""

    def own_stream(self) -> AbstractContextManager[object]:
        """Work in the block runs beside the model's, and has ended when the block does."""
        ...


class StridedMover:
    """Pages pass through a buffer on the same device, which has them in the stored order."""

    def __init__(self, layout: StridedLayout, mover_for: Callable[[KvCacheLayout], PageMajorMover]) -> None:
        _check(layout)
        self._spec, self._layers = spec, layers = layout.spec, layout.layers
        size, stride = max(1, _BUFFER_BYTES // spec.page_stride_bytes), spec.page_stride_bytes
        keys, _ = next(iter(layers.values()))
        pages = keys.new_empty((size, stride), dtype=torch.uint8)[:, : spec.page_bytes]
        shape = (spec.num_kv_heads, spec.layers_per_page, 2, spec.tokens_per_block, spec.head_dim)
        self._buffer: Tensor = pages[:, : spec.kv_bytes].view(keys.dtype).unflatten(1, shape)
        self._mover = mover_for(KvCacheLayout(spec, Region(pages.data_ptr(), stride, size, pages)))
        self._lock = threading.Lock()

    def save(self, refs: Sequence[PageRef], seeds: Sequence[int], targets: Sequence[int] | None) -> None:
        assert targets is not None
        for group, batch in self._batches(refs):
            with self._lock, self._mover.own_stream():
                self._buffer[: len(batch), :, len(self._spec.groups[group].layers) :] = 0
                self._gather(group, [refs[i].page for i in batch])
                self._mover.save(_buffered(refs, batch), [seeds[i] for i in batch], [targets[i] for i in batch])

    def load(self, refs: Sequence[PageRef], seeds: Sequence[int], sources: Sequence[int] | None) -> list[bool]:
        """What is checked is read back from where the model will read it.

        A page that fails is zeroed, since its engine may count on finite values even in slots that it masks.
        """
        assert sources is not None
        passed: dict[int, bool] = {}
        for group, batch in self._batches(refs):
            pages = [refs[i].page for i in batch]
            with self._lock, self._mover.own_stream():
                self._mover.copy_in(range(len(batch)), [sources[i] for i in batch])
                self._scatter(group, pages)
                self._gather(group, pages)
                verdicts = self._mover.load(_buffered(refs, batch), [seeds[i] for i in batch], None)
                if failed := list(compress(pages, (not is_good for is_good in verdicts))):
                    self._buffer[: len(failed)] = 0
                    self._scatter(group, failed)
            passed.update(zip(batch, verdicts, strict=True))
        return [passed[i] for i in range(len(refs))]

    def wipe(self, addresses: Sequence[int]) -> None:
        self._mover.wipe(addresses)

    def _batches(self, refs: Sequence[PageRef]) -> Iterator[tuple[int, list[int]]]:
        """Places in `refs`: of one layer group, and as many as the buffer holds."""
        for group in range(len(self._spec.groups)):
            places = [i for i, ref in enumerate(refs) if ref.group == group]
            for start in range(0, len(places), len(self._buffer)):
                yield group, places[start : start + len(self._buffer)]

    def _gather(self, group: int, pages: list[int]) -> None:
        index = torch.tensor(pages, device=self._buffer.device)
        for cached, buffered in self._parts(group, len(pages)):
            buffered.copy_(cached[index])

    def _scatter(self, group: int, pages: list[int]) -> None:
        index = torch.tensor(pages, device=self._buffer.device)
        for cached, buffered in self._parts(group, len(pages)):
            cached[index] = buffered

    def _parts(self, group: int, count: int) -> Iterator[tuple[Tensor, Tensor]]:
        for slot, layer in enumerate(self._spec.groups[group].layers):
            yield from zip(self._layers[layer], self._buffer[:count, :, slot].unbind(2), strict=True)


def _buffered(refs: Sequence[PageRef], batch: list[int]) -> list[PageRef]:
    return [refs[i]._replace(page=row) for row, i in enumerate(batch)]


def _check(layout: StridedLayout) -> None:
    spec = layout.spec
    expected = ((spec.num_kv_heads, spec.tokens_per_block, spec.head_dim), getattr(torch, spec.dtype))
    for layer in (layer for group in spec.groups for layer in group.layers):
        found = [(tuple(tensor.shape[1:]), tensor.dtype) for tensor in layout.layers.get(layer, ())]
        if found != [expected] * 2:
            raise ConfigError(f"layer {layer} needs keys and values whose pages are {expected}, but has {found}")
