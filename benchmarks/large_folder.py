"""Time opening, lookups and saves in a full folder of ten thousand pages, and in one of a million."""

import ctypes
import random
import tempfile
import time
from hashlib import sha256
from pathlib import Path
from statistics import median

from kvrelay.pool.memory import no_pinning
from kvrelay.pool.stores.base import PageWrite, Write
from kvrelay.pool.stores.folder import FolderStore
from kvrelay.pool.stores.folder.files import slot_bytes
from kvrelay.system.sizes import format_size

PROMPT_PAGES, FILL_PAGES, ROUNDS = 64, 4096, 100


def add_options(parser):
    parser.add_argument("--pages", type=int, nargs=2, default=[10_000, 1_000_000])
    parser.add_argument("--page-bytes", type=int, default=1040, help="Small pages leave the index's share largest.")
    parser.add_argument("--processor-time", action="store_true", help="In place of elapsed time, on a busy machine.")
    parser.add_argument("--under", default="/dev/shm", help="Where to make the folders.")


class FullFolder:
    def __init__(self, path, num_pages, page_bytes, clock):
        self._path, self._num_pages, self._page = path, num_pages, ctypes.create_string_buffer(page_bytes)
        self._clock = clock
        self._store = FolderStore(path, num_pages * slot_bytes(page_bytes), pinner=no_pinning)
        self._num_written, self._rng = 0, random.Random(0)
        while self._num_written < num_pages:
            self.save(min(FILL_PAGES, num_pages - self._num_written))
        self.index_bytes = sum(file.stat().st_size for file in path.glob("*/index.db*"))

    def start(self):
        began = self._clock()
        store = FolderStore(self._path, None)
        store.contains([_key(0)])
        seconds = self._clock() - began
        store.close(in_use=False)
        return seconds

    def lookup(self):
        """Of a prompt among the younger half, which no save has evicted."""
        first = self._num_written - self._rng.randrange(PROMPT_PAGES, self._num_pages // 2)
        keys = [_key(first + block) for block in range(PROMPT_PAGES)]
        began = self._clock()
        found = self._store.contains(keys) + self._store.locate(keys)
        seconds = self._clock() - began
        self._store.write([], 1)  # the use is recorded in the background, and that is no part of the next save
        assert all(found)
        return seconds

    def save(self, count=PROMPT_PAGES):
        address = ctypes.addressof(self._page)
        pages = [PageWrite(_key(self._num_written + block), "", address, block=block) for block in range(count)]
        self._num_written += count
        began = self._clock()
        assert set(self._store.write(pages, len(self._page))) == {Write.DONE}
        return self._clock() - began

    def close(self):
        self._store.close(in_use=False)


def _key(number):
    return f"kv1-{'0' * 32}-{sha256(str(number).encode()).hexdigest()}"


def main(options, stack):
    root = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.under)))
    clock = time.process_time if options.processor_time else time.perf_counter
    folders = [FullFolder(root / str(i), count, options.page_bytes, clock) for i, count in enumerate(options.pages)]
    for folder, count in zip(folders, options.pages, strict=True):
        stack.callback(folder.close)
        print(f"{count:,} pages have an index of {format_size(folder.index_bytes)}")
    for step in (FullFolder.start, FullFolder.lookup, FullFolder.save):
        small, large = map(median, zip(*([step(folder) for folder in folders] for _ in range(ROUNDS)), strict=True))
        print(f"{step.__name__:8}{small * 1000:7.2f} ms, and {large * 1000:.2f} ms: {large / small:.2f} times")
