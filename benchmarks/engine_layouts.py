"""Load a long prefix from a real pool into tensors that are laid out as vLLM's CUDA backends lay them out.

It needs no vLLM. "The copy" brings pages whose places are known into the tensors, and verifies them there. "The whole
load" runs from the order to the report, so it also finds the pages, batch by batch. Each layout must end up with the
very values that another one saved. A layout's name is its order in memory: layer, block, token (N), head, and content,
which is one token's key and then its value.
"""

import statistics
import tempfile
import time
from pathlib import Path
from random import Random

import torch

from kvrelay.bench.hardware import copy_floor_s, describe, pick_device
from kvrelay.connector import CacheSpec, ConnectorContext, LayerGroup, PageRef, PageSave, PrefixLoad
from kvrelay.pool.config import FolderStoreConfig, MooncakeStoreConfig
from kvrelay.pool.connection import connect
from kvrelay.pool.keys import checksum_seed
from kvrelay.pool.memory import StridedLayout
from kvrelay.pool.orders import PoolOrders
from kvrelay.pool.transfer.devices import pool_device
from kvrelay.pool.worker import PoolWorker
from kvrelay.system.sizes import GIB, MIB
from tests.support.mooncake import Master
from tests.support.settings import WAITING

LAYOUTS = ("LBNHC", "LBHNC", "BLHNC", "BLNHC", "BHLNC")
LAYERS, HEADS, DIM = 36, 8, 128
"""Qwen3-8B's."""
_WAIT_SECONDS = 120


def add_options(parser):
    parser.add_argument("--store", choices=("folder", "mooncake"), default="folder")
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--block-size", type=int, default=16)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    parser.add_argument("--repeats", type=int, default=5)


class Cache:
    """A worker on a cache of a little more than the prefix's size, in which the prefix's pages lie in random order."""

    def __init__(self, connection, device, order, blocks):
        spec = connection.context.spec
        sizes = {"L": LAYERS, "B": blocks * 9 // 8, "H": HEADS, "N": spec.tokens_per_block, "C": 2 * DIM}
        memory = torch.zeros([sizes[axis] for axis in order], dtype=torch.bfloat16, device=device)
        self.layers = memory.permute([order.index(axis) for axis in "LBHNC"])
        self.pages = Random(order).sample(range(blocks * 9 // 8), blocks)
        self.refs = tuple(PageRef(0, block, block.to_bytes(32), page) for block, page in enumerate(self.pages))
        self.worker = PoolWorker(connection, pool_device(device))
        layout = StridedLayout(spec, dict(enumerate(layer.chunk(2, 3) for layer in self.layers)))
        self.worker.register_kv_cache_layout(layout)
        self._connection, self._mover = connection, pool_device(device).mover(layout)

    def save(self):
        synchronize(self.layers.normal_())
        self.worker.start_load_kv(PoolOrders(saves=tuple(map(PageSave, range(len(self.refs)), self.refs))))
        wait_for(lambda: not self.worker.num_pending_saves())

    def locate(self):
        """The pages' keys and locations, once all can be read in place."""
        keys = [self._connection.keys.key(ref.group, ref.block_hash) for ref in self.refs]
        wait_for(lambda: all(place and place.address for place in self._connection.store.locate(keys)))
        return keys, self._connection.store.locate(keys)

    def copy_seconds(self):
        keys, places = self.locate()
        synchronize(self.layers.zero_())
        began = time.perf_counter()
        if not all(self._mover.load(self.refs, [*map(checksum_seed, keys)], [place.address for place in places])):
            raise SystemExit("a page failed its check")
        return time.perf_counter() - began

    def load_seconds(self):
        synchronize(self.layers.zero_())
        tokens, began = len(self.refs) * self.worker.context.spec.tokens_per_block, time.perf_counter()
        self.worker.start_load_kv(PoolOrders((PrefixLoad(0, 0, 0, tokens, True, self.refs, _WAIT_SECONDS),)))
        [report] = wait_for(self.worker.get_finished_prefix_loads)
        seconds = time.perf_counter() - began
        if len(report.arrived.get(0, ())) != len(self.refs):
            raise SystemExit(f"only {len(report.arrived.get(0, ()))} of {len(self.refs)} pages arrived")
        return seconds

    def equals(self, other):
        pairs = zip(self.layers, other.layers, strict=True)
        return all(torch.equal(ours[self.pages], theirs[other.pages]) for ours, theirs in pairs)


def synchronize(tensor):
    if tensor.is_cuda:
        torch.cuda.synchronize(tensor.device)


def wait_for(result):
    deadline = time.monotonic() + _WAIT_SECONDS
    while not (value := result()):
        if time.monotonic() > deadline:
            raise SystemExit(f"the pool did not finish within {_WAIT_SECONDS} s")
        time.sleep(0.0005)
    return value


def pool_config(store, size, stack):
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
    common = {**WAITING, "staging_buffer_bytes": 256 * MIB}
    if store == "folder":
        return FolderStoreConfig(path=folder / "pool", max_size=size, **common)
    master = Master(folder).start()
    stack.callback(master.stop)
    return MooncakeStoreConfig(pool=f"file://{master.pool}", segment_size=size, **common)


def main(options, stack):
    device = pick_device("auto")
    spec = CacheSpec((LayerGroup(tuple(range(LAYERS))),), options.block_size, HEADS, DIM, "bfloat16")
    blocks = options.tokens // options.block_size
    size = blocks * spec.kv_bytes
    config = pool_config(options.store, size * 5 // 4 + GIB // 4, stack)
    connection = connect(config, ConnectorContext(spec, "random values"), pool_device(device))
    stack.callback(connection.close)
    writer = Cache(connection, device, LAYOUTS[0], blocks)
    writer.save()
    floor = copy_floor_s(size, device)
    print(f"{describe(device)}, {connection.description}, blocks of {options.block_size}")
    print(f"floor for {size / GIB:.2f} GiB: {floor * 1000:.1f} ms, at {size / floor / 1e9:.1f} GB/s")
    for order in options.layouts:
        reader = Cache(connection, device, order, blocks)
        for name, run in (("the copy", reader.copy_seconds), ("the whole load", reader.load_seconds)):
            _warm_up, *seconds = (run() for _ in range(1 + options.repeats))
            if not reader.equals(writer):
                raise SystemExit(f"{order}: what was loaded is not what was saved")
            median = statistics.median(seconds)
            print(f"{order}, {name}: {median * 1000:.1f} ms, {median / floor:.2f}x the floor", flush=True)
