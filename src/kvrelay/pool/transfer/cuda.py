"""Moves pages of a cache on the GPU by DMA, and checks them there, beside the model's own stream."""

import ctypes
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import byref, c_int, c_size_t, c_void_p
from functools import cache, partial

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from kvrelay.connector import KvCacheLayout, PageRef
from kvrelay.kernels.checksum import write_empty_page
from kvrelay.kernels.finite import page_table
from kvrelay.kernels.page_kernels import scan
from kvrelay.pool.layerwise import Addresses, Wait
from kvrelay.pool.memory import cut_at_pins, zero_each
from kvrelay.system.sizes import KIB, MIB

log = logging.getLogger(__name__)

_PORTABLE = 1
_RELAXED_CAPTURE = 2

_CUDA_VERSION = int((torch.version.cuda or "0").partition(".")[0])
_BATCHES_SINCE = 13
_EITHER_DIRECTION = 4
_IN_STREAM_ORDER = (c_int * 6)(1)
"""A `cudaMemcpyAttributes` with no hints and no flags."""
_COPIES_PER_BATCH = 1024
"""A batch starts only once the driver has prepared all of it, which takes about half a microsecond for each copy."""
_BYTES_PER_TURN = 64 * MIB
LEAST_PIECE_BYTES = 64 * KIB if _CUDA_VERSION >= _BATCHES_SINCE else None


def pin(device: torch.device, address: int, size: int) -> Callable[[], None]:
    runtime = torch.cuda.cudart()
    with torch.cuda.device(device), _beside_captures():
        error = int(runtime.cudaHostRegister(address, size, _PORTABLE))
        if error:
            _warn_once(error)
            with suppress(RuntimeError):  # the error is reported once more, by this thread's next launch
                torch.zeros(1, device=device)
            return lambda: None

    def unpin() -> None:
        with torch.cuda.device(device), _beside_captures():
            runtime.cudaHostUnregister(address)

    return unpin


@cache
def _warn_once(error: int) -> None:
    log.warning("cannot pin some of the pool's memory (CUDA error %d); copies from it will be slower", error)


@contextmanager
def _beside_captures() -> Iterator[None]:
    """The pool's memory comes and goes at any time, and pinning it would break a graph that the engine is capturing."""
    mode = c_int(_RELAXED_CAPTURE)
    _runtime().cudaThreadExchangeStreamCaptureMode(byref(mode))
    try:
        yield
    finally:
        _runtime().cudaThreadExchangeStreamCaptureMode(byref(mode))


class Link:
    """Copies to the GPU in the order in which they are queued. Side by side, loads would also end together.

    The copy engine stays with one stream for as long as that has work, and a step's own upload would wait for a whole
    load. So two streams take turns of about a millisecond, and others get in between.
    """

    def __init__(self, device: torch.device) -> None:
        self._streams, self._lock = (torch.cuda.Stream(device), torch.cuda.Stream(device)), threading.Lock()

    def queue(
        self, targets: Addresses, sources: Addresses, sizes: Addresses, after: torch.cuda.Stream | None = None
    ) -> torch.cuda.Event:
        """Gives their end. If it raises, none of them is under way any more.

        Copies that follow a step's stream, `after`, are for that step alone, and so take one turn.
        """
        count = max(1, len(sizes) if after is not None else _BYTES_PER_TURN // int(sizes.max()))
        with self._lock:
            if after is not None:
                self._streams[0].wait_stream(after)
            try:
                for turn in (slice(first, first + count) for first in range(0, len(sizes), count)):
                    last, following = self._streams
                    following.wait_stream(last)
                    self._streams = following, last
                    queue_copies(targets[turn], sources[turn], sizes[turn], following)
            except Exception:
                self._streams[0].synchronize()
                raise
            end: torch.cuda.Event = self._streams[0].record_event()
        return end


class CudaMover:
    """Whole pages never wait for the model's stream: it is given only pages that the device is done with."""

    def __init__(self, layout: KvCacheLayout) -> None:
        self._spec, self._region = layout.spec, layout.region
        self._pages: Tensor = layout.region.tensor
        self._device = self._pages.device
        self._threads, self._link = threading.local(), Link(self._device)
        self._last_piece = torch.cuda.Event()
        for compile_kernel in (self.save, self.load):  # which the first request should not wait for
            compile_kernel([PageRef(0, 0, b"", 0)], [0], None)

    def save(self, refs: Sequence[PageRef], seeds: Sequence[int], targets: Sequence[int] | None) -> None:
        table = page_table(self._spec, refs, seeds).pin_memory()
        with self.own_stream() as stream:
            scan("sign", self._spec, self._pages, table)
            if targets:
                queue_copies(targets, self.addresses([ref.page for ref in refs]), self._spec.page_bytes, stream)

    def load(self, refs: Sequence[PageRef], seeds: Sequence[int], sources: Sequence[int] | None) -> list[bool]:
        """This thread waits for the copies, and not its stream.

        Streams share a few queues in the hardware, so one that waited could hold up the model's.
        """
        with self.own_stream():
            copied = self._queue_pages(refs, sources) if sources else self._last_piece
            try:
                table = page_table(self._spec, refs, seeds).pin_memory()
            finally:
                copied.synchronize()
            passed = self.queue_check(table)
        return passed.all(1).tolist()

    def queue_pieces(self, targets: Addresses, sources: Addresses, sizes: Addresses) -> Wait:
        model = torch.cuda.current_stream(self._device)
        with torch.cuda.device(self._device):
            self._last_piece = self._link.queue(targets, sources, sizes, after=model)
        return partial(model.wait_event, self._last_piece)

    def queue_check(self, table: Tensor) -> Tensor:
        """See `scan`."""
        return scan("check", self._spec, self._pages, table)

    def wipe(self, addresses: Sequence[int]) -> None:
        zero_each(addresses, self._spec.page_bytes)

    def make_empty(self, address: int, seed: int) -> None:
        write_empty_page(self._spec, address, seed)

    def addresses(self, pages: Sequence[int]) -> Addresses:
        return self._region.address + np.array(pages, np.int64) * self._region.stride_bytes

    def _queue_pages(self, refs: Sequence[PageRef], sources: Sequence[int]) -> torch.cuda.Event:
        targets = self.addresses([ref.page for ref in refs])
        return self._link.queue(targets, np.array(sources, np.int64), np.full(len(refs), self._spec.page_bytes))

    @contextmanager
    def own_stream(self) -> Iterator[torch.cuda.Stream]:
        """One for each thread. High priority, or a check would wait behind a whole prefill kernel."""
        if not hasattr(self._threads, "stream"):
            self._threads.stream = torch.cuda.Stream(self._device, priority=-1)
        with torch.cuda.device(self._device), torch.cuda.stream(self._threads.stream):
            try:
                yield self._threads.stream
            finally:
                self._threads.stream.synchronize()


def queue_copies(targets: ArrayLike, sources: ArrayLike, sizes: ArrayLike, stream: torch.cuda.Stream) -> None:
    """`sizes` bytes, or one size for all, from each source address to its target, in no particular order.

    torch queues copies one by one, and the link then rests for 3 µs after each. From CUDA 13 on, a batch keeps it full.
    """
    queue = c_void_p(stream.cuda_stream)
    table = np.ascontiguousarray(cut_at_pins(np.array(np.broadcast_arrays(targets, sources, sizes), np.int64)))
    if _CUDA_VERSION >= _BATCHES_SINCE:
        attributes = (_IN_STREAM_ORDER, byref(c_size_t(0)), c_size_t(1))  # one set, from the first copy on
        for first in range(0, table.shape[1], _COPIES_PER_BATCH):
            batch = table[:, first : first + _COPIES_PER_BATCH]
            lists = [c_void_p(row.ctypes.data) for row in batch]
            _check(_runtime().cudaMemcpyBatchAsync(*lists, c_size_t(batch.shape[1]), *attributes, queue))
        return
    for target, source, size in table.T.tolist():
        _check(_runtime().cudaMemcpyAsync(c_void_p(target), c_void_p(source), c_size_t(size), _EITHER_DIRECTION, queue))


@cache
def _runtime() -> ctypes.CDLL:
    return ctypes.CDLL(f"libcudart.so.{_CUDA_VERSION}")


def _check(error: int) -> None:
    if error:
        _runtime().cudaGetLastError()  # or this thread's next launch would report it too
        raise RuntimeError(f"cannot copy pages: CUDA error {error}")
