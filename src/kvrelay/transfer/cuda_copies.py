"""Queues many copies between host and device, through the CUDA runtime that torch has loaded.

torch queues them one by one, and the link then rests for 3 µs after each. From CUDA 13 on, a batch keeps it full.
"""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_int, c_size_t, c_void_p
from functools import cache

import torch

_CUDA_VERSION = int((torch.version.cuda or "0").partition(".")[0])
_BATCHES_SINCE = 13
_EITHER_DIRECTION = 4
_IN_STREAM_ORDER = (c_int * 6)(1)
"""A `cudaMemcpyAttributes` with no hints and no flags."""


def queue_copies(targets: Sequence[int], sources: Sequence[int], size: int, stream: torch.cuda.Stream) -> None:
    """`size` bytes from each source address to its target, in no particular order."""
    queue, count = c_void_p(stream.cuda_stream), len(targets)
    assert len(sources) == count
    if _CUDA_VERSION >= _BATCHES_SINCE:
        lists = ((c_size_t * count)(*values) for values in (targets, sources, [size] * count))
        attributes = (_IN_STREAM_ORDER, byref(c_size_t(0)), c_size_t(1))  # one set, from the first copy on
        _check(_runtime().cudaMemcpyBatchAsync(*lists, c_size_t(count), *attributes, queue))
        return
    for target, source in zip(targets, sources, strict=True):
        _check(_runtime().cudaMemcpyAsync(c_void_p(target), c_void_p(source), c_size_t(size), _EITHER_DIRECTION, queue))


@cache
def _runtime() -> ctypes.CDLL:
    return ctypes.CDLL(f"libcudart.so.{_CUDA_VERSION}")


def _check(error: int) -> None:
    if error:
        _runtime().cudaGetLastError()  # or this thread's next launch would report it too
        raise RuntimeError(f"cannot copy pages: CUDA error {error}")
