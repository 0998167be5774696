"""The pages that the connector has been allowed to read."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count

from kvrelay.connector.halves import SaveWhen
from kvrelay.connector.values import PATIENCE_SECONDS, PageSave
from kvrelay.core.eviction import Clock
from kvrelay.core.layout import PageRef
from kvrelay.engine.cache.manager import CacheManager
from kvrelay.engine.cache.table import Content


@dataclass(slots=True)
class _Hold:
    ref: PageRef
    overdue_at: float


class Saves:
    """Holds each page from the moment it is offered until the connector lets go of it."""

    def __init__(self, cache: CacheManager, when: SaveWhen, step_tokens: int, clock: Clock) -> None:
        self._cache, self._allocator, self._when, self._clock = cache, cache.allocator, when, clock
        self._ids = count()
        self._holds: dict[int, _Hold] = {}
        self._pages: Counter[int] = Counter()
        """The holds on each. The first page of a snapshot may have a second, for its mark."""
        self.undelivered: list[PageSave] = []
        step_pages = cache.spec.blocks_for(step_tokens) * len(cache.spec.attention_groups) + len(
            cache.spec.state_groups
        )
        self._spill_ahead = min(2 * step_pages, cache.allocator.capacity // 8)

    def __len__(self) -> int:
        return len(self._holds)

    def offer(self, content: Content, refs: Iterable[PageRef], *, reused: bool = False) -> None:
        snapshots = None if reused else self._cache.snapshots
        for ref in refs if self._when == "computed" and not content.is_deleted else ():
            if not self._pages[ref.page] and ref.block < content.shareable_blocks:
                # The mark goes first, so that a pin which finds the snapshot also finds the mark to remove.
                if snapshots and (mark := snapshots.mark(content, ref)):
                    self._hold(content, mark, reused)
                self._hold(content, ref, reused)

    def spill(self, pages_wanted: int) -> None:
        """Send the oldest pages down ahead of need, so that no step waits for the copy."""
        if self._when != "evicted":
            return
        target = max(self._spill_ahead, self._allocator.num_ready + pages_wanted)
        while self._allocator.num_ready + len(self._holds) < target and (victim := self._allocator.begin_spill()):
            page, (group, block_hash) = victim
            self._add(PageRef(group, 0, block_hash, page), False, False, self._clock(), self._allocator.tenant(page))

    def take(self) -> tuple[PageSave, ...]:
        saves, self.undelivered = tuple(self.undelivered), []
        return saves

    def finish(self, save_ids: Iterable[int]) -> None:
        refs = [hold.ref for save_id in save_ids if (hold := self._holds.pop(save_id, None))]
        for ref in sorted(refs, key=lambda ref: -ref.block):
            self._pages[ref.page] -= 1
            if self._when == "evicted":
                self._allocator.end_spill(ref.page, (ref.group, ref.block_hash))
            else:
                self._allocator.release([ref.page])

    def blocking(self) -> tuple[int, ...]:
        """The saves that are the last holders of their pages, and can still be expected to end."""
        now, holders = self._clock(), self._allocator.holders
        return tuple(
            key
            for key, hold in self._holds.items()
            if holders(hold.ref.page) == self._pages[hold.ref.page] and now < hold.overdue_at
        )

    def holds_any(self, block_hashes: Iterable[bytes]) -> bool:
        return not {hold.ref.block_hash for hold in self._holds.values()}.isdisjoint(block_hashes)

    def any_may_end(self) -> bool:
        now = self._clock()
        return any(now < hold.overdue_at for hold in self._holds.values())

    def _hold(self, content: Content, ref: PageRef, reused: bool) -> None:
        self._allocator.hold(ref.page)
        self._add(ref, reused, self._cache.retention.is_passing(content, ref), content.begun_at, content.tenant)

    def _add(self, ref: PageRef, reused: bool, expendable: bool, begun_at: float | None, tenant: str | None) -> None:
        save = PageSave(next(self._ids), ref, reused, expendable, self._allocator.priority(ref.page), begun_at, tenant)
        self._holds[save.save_id] = _Hold(ref, self._clock() + PATIENCE_SECONDS)
        self._pages[ref.page] += 1
        self.undelivered.append(save)
