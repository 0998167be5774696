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
from kvrelay.kernels.checksum import bindings, multipliers
from kvrelay.kernels.finite import queue_vetting, vetting_table
from kvrelay.kernels.page_kernels import weighted_sums
from kvrelay.kernels.paged import upload
from kvrelay.pool.layerwise import Addresses, Wait
from kvrelay.pool.memory import zero_each
from kvrelay.system.sizes import KIB, format_size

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
LEAST_PIECE_BYTES = 64 * KIB if _CUDA_VERSION >= _BATCHES_SINCE else None


def pin(device: torch.device, address: int, size: int) -> Callable[[], None]:
    runtime = torch.cuda.cudart()
    with torch.cuda.device(device), _beside_captures():
        error = int(runtime.cudaHostRegister(address, size, _PORTABLE))
        if error:
            log.warning("cannot pin %s (CUDA error %d); copies from it will be slower", format_size(size), error)
            with suppress(RuntimeError):  # the error is reported once more, by this thread's next launch
                torch.zeros(1, device=device)
            return lambda: None

    def unpin() -> None:
        with torch.cuda.device(device), _beside_captures():
            runtime.cudaHostUnregister(address)

    return unpin


@contextmanager
def _beside_captures() -> Iterator[None]:
    """The pool's memory comes and goes at any time, and pinning it would break a graph that the engine is capturing."""
    mode = c_int(_RELAXED_CAPTURE)
    _runtime().cudaThreadExchangeStreamCaptureMode(byref(mode))
    try:
        yield
    finally:
        _runtime().cudaThreadExchangeStreamCaptureMode(byref(mode))


class CudaMover:
    """Whole pages never wait for the model's stream: it is given only pages that the device is done with."""

    def __init__(self, layout: KvCacheLayout) -> None:
        self._spec = spec = layout.spec
        self._region = layout.region
        self._pages: Tensor = layout.region.tensor
        self._device = self._pages.device
        self._stored = self._pages[:, spec.kv_bytes :].view(torch.int64)
        self._multipliers = torch.from_numpy(multipliers(spec.head_bytes // 4).view(np.int64)).to(self._device)
        self._threads = threading.local()
        self._link, self._link_lock = torch.cuda.Stream(self._device), threading.Lock()
        self.load([PageRef(0, 0, b"", 0)], [0], None)  # compiles the kernels, which the first hit should not wait for

    def save(self, refs: Sequence[PageRef], seeds: Sequence[int], targets: Sequence[int] | None) -> None:
        pages = [ref.page for ref in refs]
        with self.own_stream() as stream:
            indices, bound = self._upload(torch.tensor(pages)), self._upload(self._bindings(seeds))
            self._stored[indices] = self._sums(indices) + bound
            if targets:
                queue_copies(targets, self.addresses(pages), self._spec.page_bytes, stream)

    def load(self, refs: Sequence[PageRef], seeds: Sequence[int], sources: Sequence[int] | None) -> list[bool]:
        """Batches take the link in turn, since side by side they would also end together, and leave it idle.

        A batch's check is queued in its turn too. Queued later, it was seen to wait for the next batch's copies.
        """
        with self.own_stream() as stream, self._link_lock:
            try:
                if sources:
                    queue_copies(self.addresses([ref.page for ref in refs]), sources, self._spec.page_bytes, self._link)
                with torch.cuda.stream(self._link):  # on another stream, it could wait for the next batch too
                    table = self._upload(self.check_table(refs, seeds))
            finally:
                stream.wait_stream(self._link)
            passed = self.queue_check(table).to("cpu", non_blocking=True)
        return passed.tolist()

    def queue_pieces(self, targets: Addresses, sources: Addresses, sizes: Addresses) -> Wait:
        """The link first waits for the model's stream, whose own uploads would otherwise wait for the link."""
        model = torch.cuda.current_stream(self._device)
        with torch.cuda.device(self._device), self._link_lock:
            self._link.wait_stream(model)
            queue_copies(targets, sources, sizes, self._link)
            return partial(model.wait_event, self._link.record_event())

    def check_table(self, refs: Sequence[PageRef], seeds: Sequence[int]) -> Tensor:
        """All that `queue_check` needs to know, with a column for each page."""
        return torch.cat([torch.tensor(vetting_table(self._spec, refs)), self._bindings(seeds).T])

    def queue_check(self, table: Tensor) -> Tensor:
        """bool [pages]. It uploads nothing, since even a small upload waits for the copies that are on the link."""
        pages, used_words, is_state, bound = table[0], table[1], table[2], table[3:].T
        is_intact: Tensor = self._stored[pages] - self._sums(pages) == bound
        return is_intact.logical_and(queue_vetting(self._spec, self._pages, pages, used_words, is_state)).all(1)

    def wipe(self, addresses: Sequence[int]) -> None:
        zero_each(addresses, self._spec.page_bytes)

    def _upload(self, tensor: Tensor) -> Tensor:
        return upload(tensor, self._device)

    def _bindings(self, seeds: Sequence[int]) -> Tensor:
        return torch.from_numpy(bindings(seeds, self._spec.num_kv_heads).view(np.int64))

    def _sums(self, indices: Tensor) -> Tensor:
        return weighted_sums(self._pages, indices, self._multipliers, self._spec.num_kv_heads)

    def addresses(self, pages: Sequence[int]) -> list[int]:
        return [self._region.address + page * self._region.stride_bytes for page in pages]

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
    queue, table = c_void_p(stream.cuda_stream), np.array(np.broadcast_arrays(targets, sources, sizes), np.int64)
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
