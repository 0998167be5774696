"""One step, from the moment it is planned until it has settled."""

from collections import deque
from dataclasses import dataclass, field

from kvrelay.cache.pages import PagePool
from kvrelay.cache.table import PageTable
from kvrelay.core.step import Chunk, PageCopy, StepPlan
from kvrelay.scheduler.sequence import Sequence


@dataclass(slots=True)
class Batch:
    budget: int
    """Tokens not yet charged."""
    planned_at: float
    entries: list[tuple[Sequence, PageTable, Chunk]] = field(default_factory=list)
    copies: list[PageCopy] = field(default_factory=list)
    held: list[int] = field(default_factory=list)
    """Pages that the device may touch until this step ends, and that no request holds for it."""
    pages_wanted: int = 0
    stuck: Sequence | None = None
    """The oldest request that found no page, if others cannot be what it waits for."""
    num_draws: int = 0

    def add(self, seq: Sequence, table: PageTable, num_tokens: int) -> None:
        chunk = seq.schedule(num_tokens, self.num_draws)
        self.entries.append((seq, table, chunk))
        self.budget -= num_tokens
        self.num_draws += len(chunk.draws)

    def to_plan(self) -> StepPlan | None:
        if not self.entries and not self.copies:
            return None
        return StepPlan(tuple([chunk for _, _, chunk in self.entries]), tuple(self.copies))


class StepsInFlight(deque[Batch]):
    """Oldest first."""

    def __init__(self, pool: PagePool) -> None:
        super().__init__()
        self._pool = pool

    def has_chunk_of(self, seq: Sequence) -> bool:
        return any(other is seq for batch in self for other, _, _ in batch.entries)

    def release_table(self, seq: Sequence) -> None:
        """If the device may still touch the pages, the newest step takes them over."""
        if seq.table is None:
            return
        if self and seq.num_scheduled > seq.num_settled:
            self[-1].held.extend(seq.table.tails_first())
        else:
            self._pool.release(seq.table.tails_first())
