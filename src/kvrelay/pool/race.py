"""Keeps a hit from being slower than recomputing: the load starts at the far end, the model at the near one."""

import math
import threading
from collections.abc import Iterable

from kvrelay.connector import PageRef, PrefixLoad
from kvrelay.core.eviction import Clock
from kvrelay.core.layout import ceil_div
from kvrelay.core.rate import Rate

WORTH_SECONDS = 0.02
"""A smaller loss is accepted, so that short hits stay whole and predictable."""
EVIDENCE_SECONDS = 0.25
"""A link's rate counts as known once this much reading has been timed. Less could be one hiccup."""
_READ_SECONDS = 0.25


class Race:
    """Each block is written by whoever claims it first. The engine's thread calls `trim`, the loop all else."""

    def __init__(self, load: PrefixLoad, tokens_per_block: int, clock: Clock) -> None:
        self._clock, self._size = clock, tokens_per_block
        self._link = Rate()
        self._lock = threading.Lock()
        self._start = self._floor = load.start // tokens_per_block
        self._front = end = ceil_div(load.end, tokens_per_block)
        self._pages_per_block = len(load.pages) / (end - self._start)
        self._compute_seconds_per_block = load.recompute_seconds / (end - self._start)
        self._reading_since: float | None = None
        self._pages_read = 0

    @property
    def num_trimmed_pages(self) -> int:
        return round((self._floor - self._start) * self._pages_per_block)

    def is_wanted(self, ref: PageRef) -> bool:
        return ref.block >= self._floor

    def claim(self, refs: Iterable[PageRef]) -> set[PageRef]:
        """Those of `refs` that the load may write."""
        with self._lock:
            claimed = set(filter(self.is_wanted, refs))
            self._front = min([self._front, *(ref.block for ref in claimed)])
        return claimed

    def trim(self, max_tokens: int) -> int:
        """Give the model the share of the gap that it would finish as the load finishes the rest. Gives its end."""
        with self._lock:
            gap = self._front - self._floor
            load_seconds = gap * self._pages_per_block * self.seconds_per_page()
            share = load_seconds / (load_seconds + gap * self._compute_seconds_per_block) if load_seconds else 0
            if share * load_seconds > WORTH_SECONDS:
                self._floor += min(max_tokens // self._size, math.ceil(share * gap))
            return self._floor * self._size

    def begin_reading(self, link: Rate) -> None:
        """Pages that are read in place outrun any model, so only reads through the store are timed."""
        if self._reading_since is None:
            self._link, self._reading_since = link, self._clock()

    def count_read(self, num_pages: int) -> None:
        self._pages_read += num_pages

    def pages_for_a_read(self, first: int, most: int) -> int:
        """Reads grow from `first` pages. They stay short enough to show the link's rate, and to beat their deadline."""
        count, seconds = min(most, max(first, self._pages_read)), self.seconds_per_page()
        return max(1, min(count, int(_READ_SECONDS / seconds))) if seconds else count

    def record(self) -> None:
        """Once all reads have returned. A skipped load only ages the evidence, so that the link is tried again."""
        if self._reading_since is not None:
            self._link.record(self._pages_read, self._clock() - self._reading_since)

    def seconds_per_page(self) -> float:
        """0 if unknown."""
        if self._reading_since is None:
            return 0
        if (elapsed := self._clock() - self._reading_since) >= EVIDENCE_SECONDS:
            return elapsed / max(1, self._pages_read)
        return self._link.seconds / max(1, self._link.units) if self._link.seconds >= EVIDENCE_SECONDS else 0
