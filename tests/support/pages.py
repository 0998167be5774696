"""Finds the file of a page in a folder pool."""

from array import array

from kvrelay.core.hashing import BlockHashes
from tests.support.engines import BLOCK


def stored_page(folder, engine, prompt, block, rank=0):
    hashes, worker = BlockHashes(BLOCK, None), getattr(engine.worker, "_local", engine.worker)
    hashes.extend(array("i", prompt), len(prompt))
    [path] = folder.rglob(worker.keys.on_all_ranks([(0, hashes.whole[block])])[rank])
    return path
