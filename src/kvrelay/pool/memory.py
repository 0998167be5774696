"""Memory as the pool sees it: addresses, and somebody who can copy between them and the device."""

import ctypes
import mmap
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Protocol, Self

import numpy as np

from kvrelay.config.sizes import MIB
from kvrelay.core.layout import PageRef

_MADV_POPULATE_WRITE = 23
_POPULATE_BYTES = 4 * MIB
"""At a time, since the process can map or unmap nothing meanwhile."""

Pinner = Callable[[int, int], Callable[[], None]]
"""Prepares (address, size) for fast copies to the device, and gives the function that undoes it."""


class PageMover(Protocol):
    """Calls block until the bytes have moved, and may come from several threads."""

    def save(self, pages: Sequence[int], seeds: Sequence[int], targets: Sequence[int] | None) -> None:
        """Write each page's checksums into it, then copy it to its target address, if there are any."""

    def load(self, refs: Sequence[PageRef], seeds: Sequence[int], sources: Sequence[int] | None) -> list[bool]:
        """Copy each page from its source address, if there are any, then check the copy that the model will read.

        A page passes if its checksums hold and its KV is finite. Its padding is zeroed.
        """
        ...

    def wipe(self, addresses: Sequence[int]) -> None:
        """Zero the copy of a page at each of these addresses in host memory."""


class HostMemory:
    """A mapping, pinned for as long as this object is referred to."""

    def __init__(self, mapping: mmap.mmap, pinner: Pinner) -> None:
        self.size = len(mapping)
        self.address: int = np.frombuffer(mapping, np.uint8).ctypes.data
        weakref.finalize(self, _let_go, mapping, pinner(self.address, self.size)).atexit = False

    @classmethod
    def allocate(cls, size: int, pinner: Pinner) -> Self:
        return cls(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), pinner)


def populate_soon(address: int, size: int) -> None:
    """A copy into untouched memory spends most of its time in page faults. This changes no byte."""
    start = address - address % mmap.PAGESIZE
    threading.Thread(target=_populate, args=(start, address + size), name="kvrelay-populate", daemon=True).start()


def _populate(start: int, end: int) -> None:
    madvise = ctypes.CDLL(None).madvise
    for address in range(start, end, _POPULATE_BYTES):
        length = min(_POPULATE_BYTES, end - address)
        if madvise(ctypes.c_void_p(address), ctypes.c_size_t(length), _MADV_POPULATE_WRITE):
            return


def _let_go(mapping: mmap.mmap, unpin: Callable[[], None]) -> None:
    unpin()
    mapping.close()
