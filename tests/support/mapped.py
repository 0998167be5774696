"""Pools whose pages are read in place."""

import ctypes
import tempfile
from array import array

import pytest

from kvrelay.core.hashing import BlockHashes
from tests.support.engines import BLOCK
from tests.support.waiting import eventually


@pytest.fixture(params=["folder", pytest.param("mooncake", marks=pytest.mark.mooncake)])
def mapped_pool(request, start_master):
    """Gives the settings that join one fresh pool, on each store."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        if request.param == "folder":
            yield lambda **more: {"kv_connector_config": {"folder_store": {"path": folder, **more}}}
        else:
            pool = {"pool": f"file://{start_master().pool}", "segment_size": "32MiB"}
            yield lambda **more: pool | {"kv_connector_config": {"mooncake_store": more}}


def store_in_place(engine, prompt):
    """Leaves the prompt only in the pool. Gives the address of each whole block's page in the first group."""
    engine.generate(prompt, max_tokens=1)
    engine.engine.reset_cache()
    worker, hashes = engine.worker, BlockHashes(BLOCK, None, looks_ahead=engine.engine._executor.model.max_drafts > 0)
    hashes.extend(array("i", prompt), len(prompt) - 1)
    groups = range(len(worker.context.spec.groups))
    keys = [worker.keys.key(group, block_hash) for group in groups for block_hash in hashes.whole]
    eventually(lambda: all(place and place.address for place in worker._connection.store.locate(keys)))
    return [place.address for place in worker._connection.store.locate(keys[: len(hashes.whole)])]


def overwrite(address, size):
    """With NaN, in any dtype."""
    ctypes.memset(address, 255, size)
