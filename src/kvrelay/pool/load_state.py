"""How far one load has come."""

import asyncio
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from kvrelay.connector import LoadReport, PageRef, PrefixLoad
from kvrelay.core.layout import ceil_div
from kvrelay.core.request import Source
from kvrelay.pool.race import WORTH_SECONDS, Race
from kvrelay.pool.stores.base import Location


@dataclass(slots=True, eq=False)
class StoredPage:
    ref: PageRef
    key: str
    location: Location


class Located(NamedTuple):
    """For each page of a load, as its lookup found them. All can be read in place."""

    keys: Sequence[str]
    addresses: Sequence[int]
    anchor: object
    by_layer: bool = False
    """They are copied while the request's first step runs, which leaves the loader only their check."""


def _batches(pages: tuple[PageRef, ...], size: int) -> list[tuple[PageRef, ...]]:
    """A small one gets a long load going. They double up to twice `size`: copying one outlasts locating the next."""
    batches, start, count = [], 0, ceil_div(size, 2) if len(pages) > 2 * size else size
    while start < len(pages):
        batches.append(pages[start : start + count])
        start, count = start + count, min(2 * count, 2 * size)
    return batches


class LoadState:
    def __init__(
        self, load: PrefixLoad, race: Race, batch_size: int, deadline: float, located: Located | None = None
    ) -> None:
        self.load, self.race, self.deadline, self.located = load, race, deadline, located
        # From the head, so that a failure leaves a prefix; or from the end, if the model may take the head.
        self._direction = -1 if load.may_trim else 1
        self._batches = deque(_batches(load.pages[:: self._direction], batch_size))
        self._unread: list[StoredPage] = []
        self._first_lacking = load.pages[-1].block + 1
        self.arrived: set[PageRef] = set()
        self._sources: dict[int, Source] = {}
        self.unsafe_pages: list[int] = []
        self.rejected: list[str] = []
        self.is_store_at_fault = False
        self.is_skipped = False
        self.is_spoiled = False
        """Some copy of a layer-wise load was not waited for, so the step may have read other bytes than the check."""
        self.checks: list[asyncio.Task[None]] = []
        self.has_ended = asyncio.Event()

    @property
    def is_complete(self) -> bool:
        return self._has_all(self.load.pages)

    @property
    def by_layer(self) -> bool:
        return self.located is not None and self.located.by_layer

    def next_to_locate(self) -> list[PageRef]:
        while self._batches:
            if refs := list(filter(self.is_useful, self._batches.popleft())):
                return refs
        return []

    def queue_reads(self, pages: list[StoredPage]) -> None:
        self._unread = sorted(self._unread + pages, key=lambda page: self._direction * page.ref.block)

    def next_to_read(self, count: int) -> list[StoredPage]:
        """Up to `count` pages of one peer."""
        self._unread = [page for page in self._unread if self.is_useful(page.ref)]
        pages = [page for page in self._unread[:count] if page.location.peer == self._unread[0].location.peer]
        self._unread[:count] = [page for page in self._unread[:count] if page not in pages]
        return pages

    def is_useful(self, ref: PageRef) -> bool:
        """What lies behind a page that is lacking is of no use."""
        return ref.block < self._first_lacking and self.race.is_wanted(ref)

    def lacks(self, ref: PageRef, *, store_at_fault: bool) -> None:
        self._first_lacking = min(self._first_lacking, ref.block)
        self.race.end_at(ref.block)
        self.is_store_at_fault |= store_at_fault
        self.end_if_done()

    def stop(self) -> None:
        self._first_lacking = 0

    def skip_if_lost(self) -> None:
        """A load that cannot be shared with the model is all or nothing, so stop if the rest would take longer."""
        load = self.load
        if load.may_skip and not load.may_trim and self._unread:
            seconds_left = (len(load.pages) - len(self.arrived)) * self.race.seconds_per_page()
            if seconds_left - load.recompute_seconds > WORTH_SECONDS:
                self.is_skipped = True
                self.stop()

    def add(self, page: StoredPage) -> None:
        self.arrived.add(page.ref)
        if self._sources.get(page.ref.block) != "disk":  # a block is credited to its slowest page
            self._sources[page.ref.block] = page.location.source

    def end_if_done(self) -> None:
        """In a race, reads that are of no more use are not waited for. They can no longer claim a page."""
        pages = self.load.pages
        if self.load.may_trim:
            pages = pages[: bisect_left(pages, self._first_lacking, key=attrgetter("block"))]
        if self._has_all(pages) and self.race.close():
            self.has_ended.set()

    def end_lanes(self) -> None:
        if not self.is_store_at_fault:  # a wait for a peer that failed says nothing of its link
            self.race.record()
        self.has_ended.set()

    def report(self) -> LoadReport:
        return self.load.report(
            self.arrived, sources=self._sources, unsafe_pages=self.unsafe_pages, was_skipped=self.is_skipped
        )

    def _has_all(self, pages: tuple[PageRef, ...]) -> bool:
        """But for those that the model has taken."""
        if len(self.arrived) + self.race.num_trimmed_pages < len(pages):  # quick, but it may count a page twice
            return False
        wanted = filter(self.race.is_wanted, pages)
        return len(self.arrived) == len(self.load.pages) or self.arrived.issuperset(wanted)
