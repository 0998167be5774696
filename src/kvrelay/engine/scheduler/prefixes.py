"""Lets requests on one prefix wait for the one that is already loading or computing it."""

from typing import NamedTuple

from kvrelay.core.eviction import Clock
from kvrelay.engine.scheduler.estimator import PrefillEstimator
from kvrelay.engine.scheduler.sequence import Sequence

_LEAST_PATIENCE_SECONDS = 0.5


class _Wait(NamedTuple):
    leader: Sequence
    start: int
    shared_tokens: int
    load_overdue_at: float
    """By then the waiting request could have computed the shared tokens itself."""
    is_same_load: bool
    """Whether most of the leader's load is what the waiting request would load, from the same place."""


class InFlightPrefixes:
    def __init__(self, tokens_per_block: int, estimator: PrefillEstimator, clock: Clock) -> None:
        self._size, self._estimator, self._clock = tokens_per_block, estimator, clock
        self._by_block: dict[bytes, Sequence] = {}
        self._blocks: dict[int, list[bytes]] = {}
        self._waits: dict[int, _Wait] = {}
        self._out_of_patience: set[int] = set()

    def add(self, seq: Sequence, start: int) -> None:
        """`seq` is admitted, and will make its blocks from token `start` on."""
        self._stop_waiting(seq)
        blocks = self._blocks[seq.id] = seq.content.hashes.whole[start // self._size :]
        self._by_block.update(dict.fromkeys(blocks, seq))

    def remove(self, seq: Sequence) -> None:
        self._stop_waiting(seq)
        for block in self._blocks.pop(seq.id, ()):
            if self._by_block.get(block) is seq:
                del self._by_block[block]

    def is_waiting(self, seq: Sequence) -> bool:
        wait = self._waits.get(seq.id)
        if wait is None or wait.leader.id not in self._blocks:
            return False
        if wait.leader.is_loading and self._clock() > wait.load_overdue_at:
            self._out_of_patience.add(seq.id)
            seq.may_load &= not wait.is_same_load  # it would be as slow again
            if wait.is_same_load:
                seq.note_miss("outrun", wait.start)
            return False
        return wait.leader.is_loading or wait.leader.num_settled < wait.shared_tokens

    def wait(self, seq: Sequence, start: int) -> bool:
        """Park `seq` if somebody is making the block that follows its hit of `start` tokens."""
        last = self._waits.get(seq.id)
        if last and last.leader.num_settled >= last.shared_tokens > start:
            return False  # it was made and not kept, so waiting for the next leader would gain nothing either
        hashes, block = seq.content.prefix.hashes, start // self._size
        leader = self._by_block.get(hashes[block]) if block < len(hashes) else None
        if leader is None or (leader.is_loading and (seq.id in self._out_of_patience or not seq.may_load)):
            return False
        while block < len(hashes) and self._by_block.get(hashes[block]) is leader:
            block += 1
        assert leader.table is not None
        shared, leaders_tokens = range(start, block * self._size), leader.table.num_blocks * self._size - start
        overdue_at = self._clock() + max(_LEAST_PATIENCE_SECONDS, self._estimator.seconds_for(shared))
        is_same_load = seq.ticket == leader.ticket and 2 * len(shared) >= leaders_tokens
        self._waits[seq.id] = _Wait(leader, start, shared.stop, overdue_at, is_same_load)
        return self.is_waiting(seq)

    def awaited(self, seq: Sequence) -> tuple[Sequence, int]:
        """Of a request that waits: for whom, and for how many tokens."""
        wait = self._waits[seq.id]
        return wait.leader, wait.shared_tokens

    def _stop_waiting(self, seq: Sequence) -> None:
        self._waits.pop(seq.id, None)
        self._out_of_patience.discard(seq.id)
