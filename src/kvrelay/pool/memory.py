"""Memory as the pool sees it: addresses, staging buffers, and a mover that copies to and from the device."""

import asyncio
import ctypes
import mmap
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from kvrelay.connector import CacheSpec, KvCacheLayout
from kvrelay.core.layout import PageRef
from kvrelay.system.sizes import MIB

_MADV_POPULATE_WRITE = 23
_POPULATE_BYTES = 4 * MIB
"""At a time, since the process can map or unmap nothing meanwhile."""
PIN_BYTES = 16 * MIB
"""At a time while a server runs, since it can start no work on the GPU meanwhile. This much takes about 4 ms."""

Pinner = Callable[[int, int], Callable[[], None]]
"""Prepares (address, size) for fast copies to the device, and gives the function that undoes it."""


class PageMover(Protocol):
    """Calls block until the bytes have moved, and may come from several threads."""

    def save(self, refs: Sequence[PageRef], seeds: Sequence[int], targets: Sequence[int] | None) -> None:
        """Write each page's checksums into it, then copy it to its target address, if there are any."""

    def load(self, refs: Sequence[PageRef], seeds: Sequence[int], sources: Sequence[int] | None) -> list[bool]:
        """Copy each page from its source address, if there are any, then check the copy that the model will read.

        A page passes if its checksums hold and its KV is finite. Its padding is zeroed.
        """
        ...

    def wipe(self, addresses: Sequence[int]) -> None:
        """Zero the copy of a page at each of these addresses in host memory."""

    def make_empty(self, address: int, seed: int) -> None:
        """Put a page of zeros, with its checksums, at this address in host memory."""


@dataclass(frozen=True, slots=True)
class StridedLayout:
    """A cache that is laid out in its engine's own way, such as one tensor for each layer."""

    spec: CacheSpec
    layers: Mapping[int, tuple[Any, Any]]
    """By layer, its keys and its values: tensors of shape [pages, KV heads, tokens, dim], with any strides.

    An engine that splits its blocks gives [pages, KV heads, runs, tokens of a run, dim].
    """


Layout = KvCacheLayout | StridedLayout


@dataclass(frozen=True, slots=True)
class Device:
    """What the pool needs of the device that holds the cache."""

    mover: Callable[[Layout], PageMover]
    pinner: Pinner
    auto_staging_bytes: int
    is_host: bool = True
    least_piece_bytes: int | None = None
    """Of a copy that keeps the link full beside the model's work. None if copying beside it gains nothing."""


def no_pinning(address: int, size: int) -> Callable[[], None]:
    return lambda: None


class HostMemory:
    """A mapping, pinned for as long as this object is referred to."""

    def __init__(
        self, mapping: mmap.mmap, pinner: Pinner, *, is_serving: bool = False, populates: bool = False
    ) -> None:
        """If the process `is_serving`, pinning leaves the model half of the time. See `cut_at_pins`."""
        self.size = len(mapping)
        self.address: int = np.frombuffer(mapping, np.uint8).ctypes.data
        if populates:
            _populate(self.address, self.address + self.size)
        unpins = _pin_in_pieces(self.address, self.size, pinner) if is_serving else [pinner(self.address, self.size)]
        weakref.finalize(self, _let_go, mapping, unpins).atexit = False

    @classmethod
    def allocate(cls, size: int, pinner: Pinner) -> Self:
        return cls(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), pinner)


def _pin_in_pieces(address: int, size: int, pinner: Pinner) -> list[Callable[[], None]]:
    borders, unpins = range(address - address % PIN_BYTES + PIN_BYTES, address + size, PIN_BYTES), []
    for start, end in pairwise([address, *borders, address + size]):
        began = time.monotonic()
        unpins.append(pinner(start, end - start))
        time.sleep(time.monotonic() - began)
    return unpins


def cut_at_pins(copies: NDArray[np.int64]) -> NDArray[np.int64]:
    """The same copies, as rows of targets, sources and sizes, but none spans memory that was pinned in two calls."""
    while len(long := np.flatnonzero(copies[2] > (room := PIN_BYTES - (copies[:2] % PIN_BYTES).max(0)))):
        copies = np.hstack([copies, copies[:, long] + room[long] * [[1], [1], [-1]]])
        copies[2, long] = room[long]
    return copies


def zero_each(addresses: Iterable[int], size: int) -> None:
    for address in addresses:
        ctypes.memset(address, 0, size)


def populate_soon(address: int, size: int) -> None:
    """A copy into untouched memory spends most of its time in page faults. This changes no byte."""
    start = address - address % mmap.PAGESIZE
    threading.Thread(target=_populate, args=(start, address + size), name="kvrelay-populate", daemon=True).start()


def _populate(start: int, end: int) -> None:
    """`MAP_POPULATE` would stop the whole process, for half a second a GiB."""
    madvise = ctypes.CDLL(None).madvise
    for address in range(start, end, _POPULATE_BYTES):
        length = min(_POPULATE_BYTES, end - address)
        if madvise(ctypes.c_void_p(address), ctypes.c_size_t(length), _MADV_POPULATE_WRITE):
            return


def _let_go(mapping: mmap.mmap, unpins: list[Callable[[], None]]) -> None:
    for unpin in unpins:
        unpin()
    mapping.close()


class Staging:
    """Cells of one page each, known by their address."""

    def __init__(self, cells: Iterable[int]) -> None:
        # The most recently used go out first, so that memory which is never needed is never touched.
        self._free = list(cells)[::-1]
        self.size = len(self._free)
        self._set_aside: deque[int] = deque()
        self._has_free = asyncio.Event()

    @property
    def num_set_aside(self) -> int:
        return len(self._set_aside)

    async def take(self, count: int) -> list[int]:
        """At least one cell, and at most `count`."""
        while not self._free:
            self._has_free.clear()
            await self._has_free.wait()
        return [self._free.pop() for _ in range(min(count, len(self._free)))]

    def give_back(self, cells: Iterable[int]) -> None:
        self._free.extend(cells)
        self._has_free.set()

    def set_aside(self, cells: Iterable[int]) -> None:
        """For cells that a call which was given up may still use.

        Past the bound the oldest return to service, or a few faults would end all transfers. That can cost a hit but
        not an answer: checksums are taken and verified in the KV page, never here.
        """
        self._set_aside.extend(cells)
        self.give_back([self._set_aside.popleft() for _ in range(len(self._set_aside) - self.size // 2)])
