"""Time a hit from a pool's disk, with the page cache dropped, beside a cold prompt and a plain parallel read.

A server with default settings may compute part of a prefix while it loads the rest, so another, which waits for the
pool, shows how fast the disk is read.
"""

import os
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from kvrelay.bench.cluster import Cluster
from kvrelay.bench.model_shape import ModelShape
from kvrelay.core.layout import ceil_div
from kvrelay.system.sizes import MIB
from tests.support.models import SMOL, random_prompt

MEMORY_BYTES = 16 * MIB
"""Of the pool above the disk. It holds next to nothing of a long prompt."""
PLAIN_THREADS, PLAIN_BYTES = 8, 8 * MIB
NEW_TOKENS = 16


def add_options(parser):
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--load-format", default="auto")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--stores", nargs="+", choices=("folder", "mooncake"), default=["folder", "mooncake"])
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--under", default=".", help="A folder on the disk to measure.")


def start(cluster, options, disk, store, waits):
    pool = cluster.start_pool(store, MEMORY_BYTES)
    section = pool.setdefault("kv_connector_config", {}).setdefault(f"{store}_store", {})
    section |= {"disk_path": disk, "wait_for_pool": waits}
    settings = {"dtype": "bfloat16", "device": options.device, "load_format": options.load_format, **pool}
    return cluster.start_server(store, options.model, kv_cache_config={"max_tokens": 2 * options.tokens}, **settings)


def drop_page_cache(files):
    for path in files:
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def first_token(client, prompt, files):
    client.wait_for_saves()
    client.reset_cache()
    drop_page_cache(files)
    return client.stream(prompt=prompt, max_tokens=1)


def plain_read_seconds(files, size):
    """Of the pool's own files, so that both read the same part of the disk."""
    starts = [(path, start) for path in files for start in range(0, path.stat().st_size, PLAIN_BYTES)]
    own = threading.local()

    def read(path, start):
        with path.open("rb", buffering=0) as file:
            return os.preadv(file.fileno(), [own.buffer], start)

    drop_page_cache(files)
    with ThreadPoolExecutor(PLAIN_THREADS, initializer=lambda: setattr(own, "buffer", bytearray(PLAIN_BYTES))) as pool:
        began = time.perf_counter()
        count = sum(pool.map(read, *zip(*starts[: ceil_div(size, PLAIN_BYTES)], strict=True)))
        return (time.perf_counter() - began) * size / count


def main(options, stack):
    disk = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.under))).resolve()
    cluster, ways = (
        stack.enter_context(Cluster()),
        [(each, waits) for each in options.stores for waits in (True, False)],
    )
    servers = [start(cluster, options, disk, *way) for way in ways]
    clients, prefix = [server.wait_ready().client for server in servers], random_prompt(options.tokens)
    clients[0].stream(prompt=[*prefix, 0], max_tokens=1)
    clients[0].wait_for_saves()
    files = sorted(disk.glob("*/data/*"))
    size = options.tokens * ModelShape.read(options.model, "bfloat16").kv_bytes_per_token
    # Cold prompts are asked last, since the disk would still be busy with their pages.
    rounds = [
        [first_token(client, prefix + random_prompt(NEW_TOKENS, seed=1), files) for client in clients]
        + [plain_read_seconds(files, size)]
        for _ in range(options.repeats)
    ]
    *hits, reads = zip(*rounds, strict=True)
    cold = first_token(clients[-1], random_prompt(options.tokens + NEW_TOKENS, seed=2), files).first_token_s
    print(f"cold {cold:.3f} s; a plain read {median(reads):.3f} s, at {size / median(reads) / 1e9:.2f} GB/s")
    for (store, waits), replies in zip(ways, hits, strict=True):
        seconds = [reply.first_token_s for reply in replies]
        print(
            f"{store}, {'waiting for the pool' if waits else 'default settings'}: {median(seconds):.3f} s,",
            f"{median(seconds) / median(reads):.2f} of the read, {median(seconds) / cold:.2f} of cold",
            f"({max(seconds) / cold:.2f} at worst); tokens from disk {[each.cached_from('disk') for each in replies]}",
        )
