"""Time reading a prefix from a folder on a disk, with the page cache dropped, beside a plain parallel read."""

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np

from kvrelay.pool.stores.base import PageWrite, Read
from kvrelay.pool.stores.folder import FolderStore
from kvrelay.system.sizes import MIB

PAGE_BYTES = 4_718_656
"""Of Qwen3-8B."""
PAGES_PER_CALL, LANES = 7, 2
"""As a load reads them, from the end of the prefix."""
PLAIN_THREADS, PLAIN_BYTES, ROUNDS = 8, 8 * MIB, 5


def add_options(parser):
    parser.add_argument("--pages", type=int, default=252)
    parser.add_argument("--under", default=".", help="A folder on the disk to measure.")


def cold_seconds(files, read, parts, threads):
    for file in files:
        os.fsync(file)
        os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
    began = time.perf_counter()
    with ThreadPoolExecutor(threads) as executor:
        list(executor.map(read, parts))
    return time.perf_counter() - began


def main(options, stack):
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.under)))
    store = FolderStore(folder / "pool", 2 * options.pages * PAGE_BYTES)
    stack.callback(store.close, in_use=False)
    pages = np.random.default_rng(0).integers(256, size=(PAGES_PER_CALL, PAGE_BYTES), dtype=np.uint8)
    addresses, keys = [page.ctypes.data for page in pages], [str(number) for number in range(options.pages)]
    calls = [keys[first : first + PAGES_PER_CALL] for first in range(0, len(keys), PAGES_PER_CALL)]
    plain = stack.enter_context((folder / "plain").open("w+b", buffering=0))
    for call in calls:
        store.write([PageWrite(key, "", address) for key, address in zip(call, addresses, strict=False)], PAGE_BYTES)
        plain.write(pages[: len(call)])
    files = [plain.fileno(), *(stack.enter_context(path.open()).fileno() for path in folder.glob("pool/*/data/*"))]

    def read_pages(call):
        assert set(store.read(call[::-1], addresses[: len(call)], PAGE_BYTES)) == {Read.DONE}

    def read_plainly(start):
        os.preadv(plain.fileno(), [pages.ravel()[:PLAIN_BYTES]], start)

    size = options.pages * PAGE_BYTES
    ways = ((read_pages, calls[::-1], LANES), (read_plainly, range(0, size, PLAIN_BYTES), PLAIN_THREADS))
    ours, floor = map(median, zip(*([cold_seconds(files, *way) for way in ways] for _ in range(ROUNDS)), strict=True))
    print(
        f"the folder {size / ours / 1e9:.2f} GB/s, a plain read {size / floor / 1e9:.2f} GB/s: {ours / floor:.2f} times"
    )
