"""One step, from the moment its chunks are fitted in until it has settled."""

from collections import deque
from dataclasses import dataclass, field, replace

from kvrelay.core.step import Chunk, PageCopy, StepPlan
from kvrelay.engine.cache.manager import CacheManager
from kvrelay.engine.cache.pages import PageAllocator
from kvrelay.engine.cache.table import PageTable
from kvrelay.engine.scheduler.images import Images
from kvrelay.engine.scheduler.sequence import Sequence


@dataclass(slots=True)
class Batch:
    budget: int
    """Tokens not yet charged."""
    planned_at: float
    images: Images | None = None
    entries: list[tuple[Sequence, PageTable, Chunk]] = field(default_factory=list)
    copies: list[PageCopy] = field(default_factory=list)
    held: list[int] = field(default_factory=list)
    """Pages that the device may touch until this step ends, and that no request holds for it."""
    pages_wanted: int = 0
    stuck: Sequence | None = None
    """The oldest request that found no page, if others cannot be what it waits for."""
    num_draws: int = 0
    has_loads: bool = False
    """It waits for a synchronous load, so its time says little of the model's speed."""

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

    def __init__(self, allocator: PageAllocator) -> None:
        super().__init__()
        self._allocator = allocator

    def has_chunk_of(self, seq: Sequence) -> bool:
        return any(other is seq for batch in self for other, _, _ in batch.entries)

    def release_table(self, seq: Sequence) -> None:
        """If the device may still touch the pages, the newest step takes them over."""
        if seq.table is None:
            return
        if self and seq.num_scheduled > seq.num_settled:
            self[-1].held.extend(seq.table.tails_first())
        else:
            self._allocator.release(seq.table.tails_first())


def add_chunk(cache: CacheManager, seq: Sequence, batch: Batch, budget: int) -> bool:
    """Schedule what fits `budget` and the cache. False means that not even one token found a page."""
    table = seq.table
    assert table is not None
    if budget <= 0:
        return True
    if not (seq.has_begun or seq.is_loading):
        _begin(cache, seq, table, batch)
    wanted = min(seq.num_runnable, budget)
    if batch.images and seq.num_scheduled < seq.content.prompt_length:
        # An image may take what was set aside for newer streams, which could otherwise keep it out for ever.
        wanted = max(wanted, min(seq.least_runnable, batch.budget))
        if not (wanted := seq.without_part_of_an_image(batch.images.clip(seq, wanted))):
            return True
    if wanted == 1 and seq.num_scheduled % cache.spec.tokens_per_block and not seq.max_drafts:
        batch.add(seq, table, 1)  # most steps of a stream: its last page has room
        return True
    if cache.snapshots:
        wanted = cache.snapshots.clip(seq.content, seq.num_scheduled, wanted)
    num_tokens = min(wanted, cache.tokens_that_fit(table) - seq.num_scheduled)
    if num_tokens < wanted:
        batch.pages_wanted += cache.pages_to_grow(table, seq.num_scheduled + wanted) - cache.allocator.num_ready
        num_tokens = seq.without_part_of_an_image(num_tokens)
    if num_tokens:
        cache.grow(table, _with_room_to_draft(cache, seq, table, seq.num_scheduled + num_tokens))
        batch.add(seq, table, num_tokens)
    return num_tokens > 0


def _with_room_to_draft(cache: CacheManager, seq: Sequence, table: PageTable, end: int) -> int:
    """Each draft but the last is fed to the draft layer, and takes a slot. With no page to spare there are fewer."""
    if not seq.max_drafts or end < len(seq.content.tokens):
        return end
    return max(end, min(end + seq.max_drafts - 1, seq.max_length - 1, cache.tokens_that_fit(table)))


def _begin(cache: CacheManager, seq: Sequence, table: PageTable, batch: Batch) -> None:
    seq.has_begun = True
    cache.retention.resume(table)
    gained, copies = cache.reuse_partial(table)
    if gained:
        seq.num_scheduled += gained
        seq.count_cached(replace(seq.cached, device=seq.cached.device + gained))
        batch.copies += copies
        batch.held += [copy.source for copy in copies]
