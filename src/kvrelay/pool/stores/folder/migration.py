"""Moves the pages of a version 1 folder, which has one file for each, into the current store.

A file is removed only once its page is in the index. So this can stop at any point, and the next start goes on.
"""

import logging
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kvrelay.pool.stores.base import Write
from kvrelay.pool.stores.folder.files import slot_bytes
from kvrelay.pool.stores.folder.pages import NewPage
from kvrelay.system.sizes import MIB, format_size

log = logging.getLogger(__name__)

OLD_LAYOUT = "kvrelay-v1"
_BATCH_BYTES = 32 * MIB
_BATCH_PAGES = 1024
_READ = os.O_RDONLY | os.O_NOFOLLOW

Save = Callable[[Sequence[NewPage], int, int], list[Write]]
"""Takes pages, their size, and the bytes by which the store may grow past its limit."""


class _File(NamedTuple):
    size: int
    used_at: int
    key: str


def old_limit(root: Path) -> int | None:
    with suppress(OSError, ValueError):
        return int((root / "limit").read_text())
    return None


def migrate(root: Path, save: Save) -> None:
    files = sorted(_list(root / "pages"))
    bytes_left = sum(slot_bytes(file.size) for file in files)
    if files:
        log.info("moving %d pages (%s) from %s into the new format", len(files), format_size(bytes_left), root)
    for batch in _batches(files):
        waiting = batch
        while waiting and len(left := _move(root / "pages", waiting, save, bytes_left)) < len(waiting):
            bytes_left -= (len(waiting) - len(left)) * slot_bytes(batch[0].size)
            waiting = left
        if waiting:
            raise OSError(0, "its file system is full")
    shutil.rmtree(root, ignore_errors=True)


def _move(folder: Path, files: list[_File], save: Save, bytes_left: int) -> list[_File]:
    """Gives those that found no room."""
    size = files[0].size
    buffers, pages = np.empty((len(files), size), np.uint8), {}
    for file, buffer in zip(files, buffers, strict=True):
        # One that is gone was moved by another server, or evicted by one that still runs the old version.
        with suppress(FileNotFoundError), os.fdopen(os.open(folder / file.key, _READ), "rb") as page:
            if page.readinto(buffer.data) == size:
                pages[file] = NewPage(file.key, buffer.ctypes.data, file.used_at)
    results = dict(zip(pages, save(list(pages.values()), size, bytes_left), strict=True))
    for file in pages:
        if results[file] is Write.DONE:
            (folder / file.key).unlink(missing_ok=True)
    return [file for file in pages if results[file] is not Write.DONE]


def _batches(files: list[_File]) -> Iterator[list[_File]]:
    for size, group in groupby(files, lambda file: file.size):
        alike, count = list(group), max(1, min(_BATCH_PAGES, _BATCH_BYTES // size))
        yield from (alike[first : first + count] for first in range(0, len(alike), count))


def _list(folder: Path) -> Iterator[_File]:
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                if entry.is_file(follow_symlinks=False) and (status := entry.stat()).st_size:
                    yield _File(status.st_size, status.st_mtime_ns, entry.name)
