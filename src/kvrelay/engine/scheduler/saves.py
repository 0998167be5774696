"""The pages that the connector has been allowed to read."""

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
        self._pages: set[int] = set()
        self.undelivered: list[PageSave] = []
        step_pages = cache.spec.blocks_for(step_tokens) * len(cache.spec.attention_groups) + len(
            cache.spec.state_groups
        )
        self._spill_ahead = min(2 * step_pages, cache.allocator.capacity // 8)

    def __len__(self) -> int:
        return len(self._holds)

    def offer(self, content: Content, refs: Iterable[PageRef], *, reused: bool = False) -> None:
        snapshots, is_passing = None if reused else self._cache.snapshots, self._cache.retention.is_passing
        for ref in refs if self._when == "computed" and not content.is_deleted else ():
            if ref.page not in self._pages and ref.block < content.shareable_blocks:
                self._allocator.hold(ref.page)
                for_one_turn = snapshots is not None and snapshots.is_for_one_turn(content, ref)
                self._add(ref, content.begun_at, content.tenant, reused, is_passing(content, ref), for_one_turn)

    def spill(self, pages_wanted: int) -> None:
        """Send the oldest pages down ahead of need, so that no step waits for the copy."""
        if self._when != "evicted":
            return
        target = max(self._spill_ahead, self._allocator.num_ready + pages_wanted)
        while self._allocator.num_ready + len(self._holds) < target and (victim := self._allocator.begin_spill()):
            page, (group, block_hash) = victim
            self._add(PageRef(group, 0, block_hash, page), self._clock(), self._allocator.tenant(page))

    def take(self) -> tuple[PageSave, ...]:
        saves, self.undelivered = tuple(self.undelivered), []
        return saves

    def finish(self, save_ids: Iterable[int]) -> None:
        refs = [hold.ref for save_id in save_ids if (hold := self._holds.pop(save_id, None))]
        for ref in sorted(refs, key=lambda ref: -ref.block):
            self._pages.remove(ref.page)
            if self._when == "evicted":
                self._allocator.end_spill(ref.page, (ref.group, ref.block_hash))
            else:
                self._allocator.release([ref.page])

    def blocking(self) -> tuple[int, ...]:
        """The saves that are the last holders of their pages, and can still be expected to end."""
        now, holders = self._clock(), self._allocator.holders
        return tuple(key for key, hold in self._holds.items() if holders(hold.ref.page) == 1 and now < hold.overdue_at)

    def holds_any(self, block_hashes: Iterable[bytes]) -> bool:
        return not {hold.ref.block_hash for hold in self._holds.values()}.isdisjoint(block_hashes)

    def any_may_end(self) -> bool:
        now = self._clock()
        return any(now < hold.overdue_at for hold in self._holds.values())

    def _add(
        self,
        ref: PageRef,
        begun_at: float | None,
        tenant: str | None,
        reused: bool = False,
        expendable: bool = False,
        for_one_turn: bool = False,
    ) -> None:
        priority = self._allocator.priority(ref.page)
        save = PageSave(next(self._ids), ref, reused, expendable, priority, begun_at, tenant, for_one_turn)
        self._holds[save.save_id] = _Hold(ref, self._clock() + PATIENCE_SECONDS)
        self._pages.add(ref.page)
        self.undelivered.append(save)
