"""Lets requests on one prefix wait for the one that is already loading or computing it."""

from typing import NamedTuple

from kvrelay.core.eviction import Clock
from kvrelay.scheduler.pace import Pace
from kvrelay.scheduler.sequence import Sequence

_LEAST_PATIENCE_SECONDS = 0.5


class _Wait(NamedTuple):
    maker: Sequence
    shared_tokens: int
    load_overdue_at: float
    """By then the waiting request could have computed the shared tokens itself."""


class Makers:
    def __init__(self, tokens_per_block: int, pace: Pace, clock: Clock) -> None:
        self._size, self._pace, self._clock = tokens_per_block, pace, clock
        self._by_block: dict[bytes, Sequence] = {}
        self._blocks: dict[int, list[bytes]] = {}
        self._waits: dict[int, _Wait] = {}

    def add(self, seq: Sequence, start: int) -> None:
        """`seq` is admitted, and will make its blocks from token `start` on."""
        self._waits.pop(seq.id, None)
        blocks = self._blocks[seq.id] = seq.content.hashes.whole[start // self._size :]
        self._by_block.update(dict.fromkeys(blocks, seq))

    def remove(self, seq: Sequence) -> None:
        self._waits.pop(seq.id, None)
        for block in self._blocks.pop(seq.id, ()):
            if self._by_block.get(block) is seq:
                del self._by_block[block]

    def is_waiting(self, seq: Sequence) -> bool:
        wait = self._waits.get(seq.id)
        if wait is None or wait.maker.id not in self._blocks:
            return False
        if wait.maker.is_loading and self._clock() > wait.load_overdue_at:
            seq.may_load = False  # its own load would begin with the same slow pages
            return False
        return wait.maker.is_loading or wait.maker.num_settled < wait.shared_tokens

    def wait(self, seq: Sequence, start: int) -> bool:
        """Park `seq` if somebody is making the block that follows its hit of `start` tokens."""
        last = self._waits.get(seq.id)
        if last and last.maker.num_settled >= last.shared_tokens > start:
            return False  # it was made and not kept, so waiting for the next maker would gain nothing either
        hashes, block = seq.content.prefix.hashes, start // self._size
        maker = self._by_block.get(hashes[block]) if block < len(hashes) else None
        if maker is None or (maker.is_loading and not seq.may_load):
            return False
        while block < len(hashes) and self._by_block.get(hashes[block]) is maker:
            block += 1
        patience = max(_LEAST_PATIENCE_SECONDS, self._pace.seconds_for(block * self._size - start))
        self._waits[seq.id] = _Wait(maker, block * self._size, self._clock() + patience)
        return self.is_waiting(seq)
