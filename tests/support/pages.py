"""Finds the pages of a folder pool by docs/format.md alone, so that tests can read and damage them."""

import os
from array import array
from dataclasses import dataclass
from pathlib import Path

from kvrelay.core.hashing import BlockHashes
from kvrelay.pool.stores.folder import FolderStore
from tests.support.engines import BLOCK
from tests.support.folders import query


@dataclass(frozen=True)
class StoredPage:
    folder: Path
    name: str
    file: int
    start: int
    size: int

    @property
    def path(self):
        return Path(self.folder, "kvrelay-v2/data", str(self.file))

    def read_bytes(self):
        with self.path.open("rb") as file:
            return os.pread(file.fileno(), self.size, self.start)

    def write_bytes(self, data):
        assert len(data) == self.size
        with self.path.open("r+b") as file:
            os.pwrite(file.fileno(), data, self.start)

    def exists(self):
        return self.name in stored_pages(self.folder)

    def unlink(self):
        store = FolderStore(self.folder, None)
        store.remove([self.name])
        store.write([], 1)  # which waits for the removal
        store.close(in_use=False)


def stored_pages(folder):
    """By key."""
    return {row[0]: StoredPage(folder, *row) for row in query(folder, "SELECT key, file, start, size FROM pages")}


def stored_page(folder, engine, prompt, block, rank=0):
    hashes, worker = BlockHashes(BLOCK, None), getattr(engine.worker, "_local", engine.worker)
    hashes.extend(array("i", prompt), len(prompt))
    return stored_pages(folder)[worker.keys.on_all_ranks([(0, hashes.whole[block])])[rank]]
