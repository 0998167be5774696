"""Pages of any size of tensor parallelism, read at any other."""

from itertools import permutations

import numpy as np
import pytest
import torch

from kvrelay.connector import CacheSpec, ConnectorContext, KvCacheLayout, LayerGroup, PageRef, Region
from kvrelay.pool.keys import KeySpace, checksum_seed
from kvrelay.pool.stores.base import PageWrite, Read
from kvrelay.pool.stores.folder import FolderStore
from kvrelay.pool.stores.resharded import ReshardedStore
from kvrelay.pool.transfer.cpu import CpuMover
from tests.support.pages import stored_pages

HEADS, BLOCK_HASH = 6, b"h" * 32
KV = np.random.default_rng(0).standard_normal((HEADS, 2 * 4 * 2), np.float32).view(np.uint8)


class Rank:
    def __init__(self, folder, rank, size):
        self.spec = spec = CacheSpec((LayerGroup((0,)),), 4, HEADS // size, 2, "float32")
        self.keys = KeySpace(ConnectorContext(spec, "model", {}, rank, size), None, None)
        self.key, self.store = (
            self.keys.key(0, BLOCK_HASH),
            ReshardedStore(FolderStore(folder, 1 << 20), self.keys, spec.head_bytes),
        )
        self.page = torch.zeros((1, spec.page_bytes), dtype=torch.uint8)
        self.mover = CpuMover(KvCacheLayout(spec, Region(self.page.data_ptr(), spec.page_bytes, 1, self.page)))
        self.kv = torch.from_numpy(KV[self.keys.heads].ravel())

    def save(self):
        self.page[0, : self.spec.kv_bytes] = self.kv
        self.mover.save([PageRef(0, 0, BLOCK_HASH, 0)], [checksum_seed(self.key)], None)
        self.store.write([PageWrite(self.key, "", self.page.data_ptr())], self.spec.page_bytes)

    def load(self):
        assert self.store.locate([self.key])[0].size == self.spec.page_bytes
        assert self.store.read([self.key], [self.page.data_ptr()], self.spec.page_bytes) == [Read.DONE]
        return self.mover.load([PageRef(0, 0, BLOCK_HASH, 0)], [checksum_seed(self.key)], None)[0]


def ranks(folder, size):
    return [Rank(folder, rank, size) for rank in range(size)]


@pytest.mark.parametrize(("written", "read"), list(permutations((1, 2, 3, 6), 2)))
def test_each_rank_gets_its_own_heads_with_checksums_that_pass(written, read, tmp_path):
    for rank in ranks(tmp_path, written):
        rank.save()
    for rank in ranks(tmp_path, read):
        assert rank.store.contains([rank.key, rank.keys.key(0, b"x" * 32), "probe"]) == [True, False, False]
        assert rank.load()
        assert torch.equal(rank.page[0, : rank.spec.kv_bytes], rank.kv)


def test_a_page_needs_all_its_pieces(tmp_path):
    for rank in ranks(tmp_path, 3)[:2]:
        rank.save()
    assert [rank.store.contains([rank.key])[0] for rank in ranks(tmp_path, 2)] == [True, False]


def test_a_damaged_or_misplaced_piece_fails_the_check_and_is_removed(tmp_path):
    writers, [reader] = ranks(tmp_path, 2), ranks(tmp_path, 1)
    for rank in writers:
        rank.save()
    first, second = (stored_pages(tmp_path)[rank.key] for rank in writers)
    second.write_bytes(first.read_bytes())

    assert not reader.load()
    reader.store.remove([reader.key])
    assert not second.exists()
