"""Decides whether a waiting request joins the batch, and from which prefix."""

from collections.abc import Callable, Collection
from enum import Enum, auto

from kvrelay.config.settings import Settings
from kvrelay.core.request import CachedTokens
from kvrelay.engine.cache.manager import CacheManager, Hole
from kvrelay.engine.cache.table import PageTable
from kvrelay.engine.scheduler.batch import Batch, add_chunk
from kvrelay.engine.scheduler.loads import Loads, Reservation
from kvrelay.engine.scheduler.prefixes import InFlightPrefixes
from kvrelay.engine.scheduler.saves import Saves
from kvrelay.engine.scheduler.sequence import Sequence

MAX_HEADROOM_TOKENS = 4096
MAX_ASKING = 32
"""Requests that wait for a lookup at one time. With more, the last would spend its patience behind the others."""


class Verdict(Enum):
    ADMITTED = auto()
    PARKED = auto()
    """It is not admitted, but those behind it are still to be considered."""
    REJECTED = auto()
    """There is no budget or no room. Nobody passes, or a large request would never get in."""


def is_open_ended(seq: Sequence) -> bool:
    return seq.params.max_tokens is None and not seq.content.request.hands_off


class Admission:
    def __init__(
        self,
        settings: Settings,
        cache: CacheManager,
        loads: Loads,
        saves: Saves,
        prefixes: InFlightPrefixes,
        asks_late: bool,
    ) -> None:
        self._cache, self._loads, self._saves, self._prefixes = cache, loads, saves, prefixes
        self._asks_late = asks_late or not settings.scheduler_config.enable_prefix_aware_scheduling
        self._never_evicts = settings.scheduler_config.capacity_scheduler_policy == "guaranteed_no_evict"
        # A request that was handed over could not be preempted without a prefill, which it came here to avoid.
        self.reserves_some_replies = settings.cache_transceiver_config is not None and not self._never_evicts
        self._chunk_tokens, self._chunked_prefill = settings.max_num_tokens, settings.enable_chunked_prefill
        self._max_running = settings.max_batch_size
        self._promised = 0
        self._is_alone = True
        self._has_rivals = False
        """Whether anything else would have to wait for a step of the request that is considered."""
        self._seats = 0
        """Free in this round. A request that waits for a lookup keeps one, so only those about to run are looked up."""
        self._asking: set[int] = set()
        self._asked_before: set[int] = set()
        """Those that waited for a lookup in the last round, and have not been reached in this one."""
        self._is_closed = False

    def open(self, running: Collection[Sequence], has_handoffs: bool, *, has_rivals: bool) -> None:
        """Begin a round of `consider`, by counting the pages that running requests are still to take."""
        self._promised = sum(self._pages_to_come(seq, seq.table) for seq in running if seq.table)
        self._is_alone, self._has_rivals = not (running or has_handoffs), has_rivals
        self._seats, self._is_closed = self._max_running - len(running), False
        self._asked_before, self._asking = self._asking, set()

    def consider(self, seq: Sequence, batch: Batch, is_ready: Callable[[Sequence], bool]) -> Verdict:
        was_asking = seq.id in self._asked_before
        self._asked_before.discard(seq.id)
        if not self._is_closed and len(self._asking) < min(self._seats, MAX_ASKING):
            if (verdict := self._try(seq, batch) if is_ready(seq) else Verdict.PARKED) is not Verdict.REJECTED:
                return verdict
        elif was_asking:
            self._collect_answer(seq)
        self._is_closed = True
        return Verdict.PARKED if self._asked_before else Verdict.REJECTED

    def _collect_answer(self, seq: Sequence) -> None:
        """Even if it cannot be used now. Left to lie, it would later pass for new, or for a connector that hangs."""
        if reservation := self._reserve(seq, self._local_hit(seq)):
            self._loads.release(reservation)

    def _reserve(self, seq: Sequence, start: int) -> Reservation | None:
        reservation = self._loads.reserve(seq, start, is_alone=not self._has_rivals)
        if reservation is None:
            self._asking.add(seq.id)
        return reservation

    def _local_hit(self, seq: Sequence) -> int:
        return self._cache.match(seq.content, seq.content.prefix.num_tokens) if self._cache.reuses else 0

    def _try(self, seq: Sequence, batch: Batch) -> Verdict:
        if self._prefixes.is_waiting(seq):
            return Verdict.PARKED
        start = self._local_hit(seq)
        if self._cache.reuses and self._prefixes.wait(seq, start):
            if self._cache.snapshots:
                leader, shared_tokens = self._prefixes.awaited(seq)
                self._cache.snapshots.want(leader.content, shared_tokens)
            return Verdict.PARKED
        return self._ask_late(seq, start, batch) if self._asks_late else self._ask_first(seq, start, batch)

    def _ask_first(self, seq: Sequence, start: int, batch: Batch) -> Verdict:
        """Reserve, then charge the budget only for what is left to compute."""
        reservation = self._reserve(seq, start)
        if reservation is None:
            return Verdict.PARKED
        parks = reservation.is_async and reservation.end > start
        if parks or self._has_budget(seq, reservation.end, batch):
            table, holes = self._cache.attach(seq.content, reservation.end)
            if self._has_room(seq, table, len(holes), batch):
                self._admit(seq, reservation, table, holes, batch)
                return Verdict.ADMITTED
            self._cache.allocator.release(table.tails_first())
        self._loads.release(reservation)
        return Verdict.REJECTED

    def _ask_late(self, seq: Sequence, start: int, batch: Batch) -> Verdict:
        """Give the request its place and its charge as if there were no connector, and only then ask."""
        if not self._has_budget(seq, start, batch):
            return Verdict.REJECTED
        local, _ = self._cache.attach(seq.content, start)
        has_room = self._has_room(seq, local, 0, batch)
        self._cache.allocator.release(local.tails_first())
        if not has_room:
            return Verdict.REJECTED
        budget_after = max(0, batch.budget - (len(seq.content.tokens) - start))
        verdict = self._ask_first(seq, start, batch)
        if verdict is Verdict.ADMITTED:
            batch.budget = budget_after
        return verdict

    def _has_budget(self, seq: Sequence, start: int, batch: Batch) -> bool:
        may_split = self._chunked_prefill or seq.num_generated  # a replay may have outgrown the whole budget
        return batch.budget >= (1 if may_split else len(seq.content.tokens) - start)

    def _has_room(self, seq: Sequence, table: PageTable, num_holes: int, batch: Batch) -> bool:
        pool = self._cache.allocator
        # The estimate is generous, and `Intake` has seen to it that a request fits when it runs alone.
        needed = num_holes + (0 if self._is_alone else self._promised + self._pages_to_come(seq, table))
        short = max(needed - pool.num_unheld, num_holes - pool.num_ready)
        if short > 0:
            batch.pages_wanted += short
            batch.stuck = batch.stuck or (seq if self._is_alone else None)
        return short <= 0

    def _pages_to_come(self, seq: Sequence, table: PageTable) -> int:
        length = len(seq.content.tokens)
        if self._never_evicts or (self.reserves_some_replies and not is_open_ended(seq)):
            length = seq.max_length - 1
        elif self.reserves_some_replies:
            # Room to double. A new reply keeps nobody out, and a long one gets far between two preemptions.
            headroom = min(max(seq.num_generated, self._cache.spec.tokens_per_block), MAX_HEADROOM_TOKENS)
            length = min(length + headroom, seq.max_length - 1)
        return self._cache.pages_to_reach(table, length, self._chunk_tokens + seq.max_drafts)

    def _admit(
        self, seq: Sequence, reservation: Reservation, table: PageTable, holes: list[Hole], batch: Batch
    ) -> None:
        if self._cache.snapshots:
            seen = max(reservation.seen, self._cache.match_kv(seq.content))
            self._cache.snapshots.plan(seq.content, reservation.end, seen)
            if self._cache.snapshots.is_missing(reservation.end, seen):
                seq.note_miss("no_snapshot", reservation.end)
        self._saves.offer(seq.content, self._cache.reused(table), reused=True)
        seq.resume(table, reservation.end)
        self._prefixes.add(seq, reservation.start)
        if holes:
            self._loads.accept(reservation, seq, table, holes)
        else:
            self._loads.release(reservation)
            seq.count_cached(CachedTokens(device=reservation.end))
        if holes and reservation.is_async:
            seq.resume(table, reservation.start)
            table.num_published = reservation.start // self._cache.spec.tokens_per_block
        else:
            add_chunk(self._cache, seq, batch, batch.budget)
            batch.has_loads |= bool(holes)
        seq.is_loading, seq.load_start = bool(holes), reservation.start
        self._promised += self._pages_to_come(seq, table)
        self._is_alone = False
        self._seats -= 1
