"""Holds vLLM's blocks while the workers copy them out, through vLLM's own reference counts."""

import time
from collections import Counter
from collections.abc import Mapping

from vllm.v1.core.block_pool import BlockPool

from kvrelay.connector import PageRef, PageSave

_RECHECK_SECONDS = 10.0
"""A page that serves local hits is offered again in case the pool has lost it, but not with each request."""


class Saves:
    def __init__(self, blocks: BlockPool, num_ranks: int) -> None:
        self._blocks, self._num_ranks = blocks, num_ranks
        self._holds: dict[int, PageRef] = {}
        self._let_go: Counter[int] = Counter()
        self._last_offers: dict[int, tuple[bytes, float]] = {}
        """By page."""
        self._undelivered: list[PageSave] = []

    def __len__(self) -> int:
        return len(self._holds)

    def offer(self, save: PageSave) -> bool:
        """Gives whether it will go to the workers."""
        ref = save.ref
        block_hash, offered_at = self._last_offers.get(ref.page, (b"", 0))
        if save.reused and block_hash == ref.block_hash and time.monotonic() - offered_at < _RECHECK_SECONDS:
            return False
        self.note_stored(ref)
        self._blocks.touch([self._blocks.blocks[ref.page]])
        self._holds[save.save_id] = ref
        self._undelivered.append(save)
        return True

    def note_stored(self, ref: PageRef) -> None:
        self._last_offers[ref.page] = (ref.block_hash, time.monotonic())

    def take(self) -> tuple[PageSave, ...]:
        saves, self._undelivered = tuple(self._undelivered), []
        return saves

    def finish(self, ranks_by_save: Mapping[int, int]) -> None:
        self._let_go.update(ranks_by_save)
        ended = [save_id for save_id in ranks_by_save if self._let_go[save_id] == self._num_ranks]
        for save_id in ended:
            del self._let_go[save_id]
        # vLLM evicts in the order of freeing, and a head is worth more than its tail.
        refs = sorted(map(self._holds.pop, ended), key=lambda ref: -ref.block)
        self._blocks.free_blocks([self._blocks.blocks[ref.page] for ref in refs])

    def blocking(self) -> tuple[int, ...]:
        """The saves whose pages nothing else holds."""
        holds, blocks = Counter(ref.page for ref in self._holds.values()), self._blocks.blocks
        return tuple(save_id for save_id, ref in self._holds.items() if blocks[ref.page].ref_cnt == holds[ref.page])
