"""The large files that hold a folder's pages."""

import ctypes
import logging
import mmap
import os
import shutil
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from kvrelay.core.layout import ceil_div
from kvrelay.pool.memory import HostMemory, Pinner
from kvrelay.pool.stores.base import Read, view
from kvrelay.pool.stores.folder.access import Access
from kvrelay.system.sizes import MIB

log = logging.getLogger(__name__)

_ALIGNMENT_BYTES = 256
_HEADROOM_BYTES = 8 * MIB
"""Left free on the file system, since even replacing a page needs room for the index's log."""
_MAX_THREADS = 8
_BYTES_PER_THREAD = 4 * MIB
_SCAN_SECONDS = 0.05
_CLOSE_SECONDS = 2.0


class Extent(NamedTuple):
    file: int
    start: int
    size: int


def slot_bytes(page_bytes: int) -> int:
    return ceil_div(page_bytes, _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES


class Files:
    """A file is allocated whole and never resized, since touching a mapping where it has no memory is a SIGBUS."""

    def __init__(self, folder: Path, access: Access) -> None:
        self._folder, self._access = folder, access
        self._mappings: dict[int, HostMemory] = {}
        self._mapper: threading.Thread | None = None
        self._closed = threading.Event()

    def free_bytes(self) -> int:
        usage = shutil.disk_usage(self._folder)
        return max(0, usage.free - min(_HEADROOM_BYTES, usage.total // 8))

    def create(self, size: int) -> int:
        """Named by the time, so that no name comes back when the folder is deleted and made again."""
        file = time.time_ns()
        descriptor = self._access.open(self._path(file))
        try:
            os.posix_fallocate(descriptor, 0, size)
        except OSError:
            self.remove(file)
            raise
        finally:
            os.close(descriptor)
        return file

    def remove(self, file: int) -> None:
        self._path(file).unlink(missing_ok=True)

    def listed(self) -> set[int]:
        return {int(path.name) for path in self._folder.iterdir() if path.name.isdecimal()}

    def mapped(self, files: Collection[int]) -> dict[int, HostMemory]:
        """Those of `files` that can be read in place."""
        mappings = self._mappings
        return {file: mappings[file] for file in files if file in mappings and self._is_whole(file, mappings[file])}

    def read(self, pages: Sequence[Extent], addresses: Sequence[int]) -> list[Read]:
        """Each thread takes a run of pages in the order in which they lie, so that a disk sees long transfers."""
        order = sorted(range(len(pages)), key=pages.__getitem__)
        threads = min(_MAX_THREADS, sum(page.size for page in pages) // _BYTES_PER_THREAD)
        results = [Read.MISSING] * len(pages)

        def run(indices: list[int]) -> None:
            for index in indices:
                results[index] = self._read(pages[index], addresses[index])

        if threads <= 1:
            run(order)
        else:
            share = ceil_div(len(order), threads)
            with ThreadPoolExecutor(threads, "kvrelay-file") as executor:
                list(executor.map(run, (order[first : first + share] for first in range(0, len(order), share))))
        return results

    def write(self, pages: Sequence[Extent], addresses: Sequence[int]) -> None:
        """On the caller's thread: several calls run side by side, and starting threads for each slows the model."""
        mappings = self.mapped({page.file for page in pages})
        for file, pairs in groupby(sorted(zip(pages, addresses, strict=True)), key=lambda pair: pair[0].file):
            if memory := mappings.get(file):  # the kernel lets only one thread at a time write to a file
                for page, address in pairs:
                    ctypes.memmove(memory.address + page.start, address, page.size)
                continue
            with self._open(file, os.O_WRONLY) as descriptor:
                for page, address in pairs:
                    if os.pwrite(descriptor, view(address, page.size), page.start) < page.size:
                        raise OSError(0, "a page was written only in part")

    def keep_mapped(self, pinner: Pinner, list_files: Callable[[], Iterable[int]]) -> None:
        """In the background, since that takes about a second for each GiB. Until then a file is read."""
        self._mapper = threading.Thread(target=self._watch, args=(pinner, list_files), name="kvrelay-map", daemon=True)
        self._mapper.start()

    def close(self) -> None:
        """A file's memory is freed when the last load that refers to its mapping has ended."""
        self._closed.set()

    def wait_until_unpinned(self) -> None:
        if self._mapper:
            self._mapper.join(_CLOSE_SECONDS)

    def _watch(self, pinner: Pinner, list_files: Callable[[], Iterable[int]]) -> None:
        while not self._closed.is_set():
            try:
                self._map_next(pinner, set(list_files()))
            except Exception as error:  # the store's own calls report a folder that is broken
                log.debug("cannot map the pool's files, so they are read: %r", error)
                self._closed.wait(1)
        self._mappings = {}

    def _map_next(self, pinner: Pinner, files: set[int]) -> None:
        self._mappings = {file: memory for file, memory in self._mappings.items() if file in files}
        for file in sorted(files - self._mappings.keys(), reverse=True):
            with suppress(FileNotFoundError), self._open(file, os.O_RDWR) as descriptor:
                memory = HostMemory(mmap.mmap(descriptor, 0), pinner, is_serving=True, populates=True)
                self._mappings = self._mappings | {file: memory}
                return
        self._closed.wait(_SCAN_SECONDS)

    def _is_whole(self, file: int, memory: HostMemory) -> bool:
        try:
            return self._path(file).stat().st_size >= memory.size
        except OSError:
            return False

    def _read(self, page: Extent, address: int) -> Read:
        try:
            with self._open(page.file, os.O_RDONLY) as descriptor:
                count = os.preadv(descriptor, [view(address, page.size)], page.start)
        except OSError:
            return Read.MISSING
        return Read.DONE if count == page.size else Read.WRONG_SIZE

    @contextmanager
    def _open(self, file: int, flags: int) -> Iterator[int]:
        descriptor = os.open(self._path(file), flags | os.O_NOFOLLOW)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def _path(self, file: int) -> Path:
        return self._folder / str(file)
