"""Keeps the link busy while scattered pages are loaded to a GPU: one buffer fills while the other is emptied."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle

import torch
from torch import Tensor

from kvrelay.connector import PageRef
from kvrelay.kernels.finite import page_table
from kvrelay.kernels.paged import upload
from kvrelay.pool.memory import StridedLayout
from kvrelay.pool.transfer import strided
from kvrelay.pool.transfer.cuda import CudaMover, queue_copies
from kvrelay.pool.transfer.strided import Batch, PageBuffer, StridedMover


class _LoadBuffer:
    def __init__(self, layout: StridedLayout) -> None:
        self._buffer, self._is_empty = _new_buffer(layout), torch.cuda.Event()
        self._mover, self._page_bytes = CudaMover(self._buffer.layout), layout.spec.page_bytes

    def queue_load(self, group: int, sources: list[int], table: Tensor, link: torch.cuda.Stream) -> Tensor:
        """`table` is a row of the cache's pages on top of a `page_table`. Gives the verdicts, on the device."""
        stream = torch.cuda.current_stream()
        link.wait_event(self._is_empty)
        try:
            queue_copies(self._mover.addresses(range(len(sources))), sources, self._page_bytes, link)
        finally:
            stream.wait_stream(link)
        self._buffer.scatter_and_read_back(group, table[0])
        passed = self._mover.queue_check(table[1:]).all(1)
        self._is_empty.record(stream)
        return passed


class StridedCudaMover(StridedMover):
    """Saves have a buffer of their own, so a load never waits for one."""

    def __init__(self, layout: StridedLayout) -> None:
        buffer = _new_buffer(layout)
        self._cuda, self._spec = CudaMover(buffer.layout), buffer.layout.spec
        super().__init__(buffer, self._cuda)
        self._load_buffers = cycle([_LoadBuffer(layout), _LoadBuffer(layout)])
        self._link, self._link_lock, self._lock = torch.cuda.Stream(buffer.device), threading.Lock(), threading.Lock()
        torch.cuda.current_stream(buffer.device).synchronize()  # the kernels' tables were made on it
        with self._buffer_in_use():  # compiles the kernels, which the first hit should not wait for
            for group in range(len(layout.spec.groups)):
                buffer.gather(group, torch.zeros(1, dtype=torch.int64, device=buffer.device))

    def _load(
        self, batches: list[Batch], refs: Sequence[PageRef], seeds: Sequence[int], sources: Sequence[int]
    ) -> list[bool]:
        """All of it is queued at once, so that the link does not wait for this thread between batches."""
        if not batches:
            return []
        table = self._table(batches, refs, seeds)
        with self._cuda.own_stream():
            with self._link_lock:
                with torch.cuda.stream(self._link):
                    tables = upload(table, self._buffer.device).split([len(batch.places) for batch in batches], dim=1)
                verdicts = [
                    next(self._load_buffers).queue_load(batch.group, batch.of(sources), columns, self._link)
                    for batch, columns in zip(batches, tables, strict=True)
                ]
            passed = torch.cat(verdicts).to("cpu", non_blocking=True)
        return passed.tolist()

    def _table(self, batches: list[Batch], refs: Sequence[PageRef], seeds: Sequence[int]) -> Tensor:
        places = [place for batch in batches for place in batch.places]
        checks = page_table(self._spec, [row for batch in batches for row in batch.rows], [seeds[at] for at in places])
        return torch.cat([torch.tensor([[refs[at].page for at in places]]), checks])

    @contextmanager
    def _buffer_in_use(self) -> Iterator[None]:
        with self._lock, self._cuda.own_stream():
            yield


def _new_buffer(layout: StridedLayout) -> PageBuffer:
    return PageBuffer(layout, strided.BUFFER_BYTES)
