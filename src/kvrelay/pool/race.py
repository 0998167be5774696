"""Keeps a hit from being slower than recomputing: the load starts at the far end, the model at the near one."""

import math
import threading
from collections.abc import Iterable
from itertools import count

from kvrelay.connector import CacheSpec, PageRef, PrefixLoad
from kvrelay.core.eviction import Clock
from kvrelay.core.layout import ceil_div
from kvrelay.core.rate import Rate
from kvrelay.system.sizes import MIB

WORTH_SECONDS = 0.02
"""A smaller loss is accepted, so that short hits stay whole and predictable."""
_EVIDENCE_SECONDS = 0.25
"""A link's rate counts as known once this much reading has been timed. Less could be one hiccup."""
_LARGE_BYTES = 64 * MIB
_LEAST_EVIDENCE_SECONDS = 0.01
_EVIDENCE_SHARE = 0.02
_STAKE = 8
"""The model is given work for at most this many times as long as the link has been timed, in case it recovers."""
_STEP_SECONDS = 0.01
"""About the least that a step takes on a GPU. What follows a loaded tail needs one, so a tail must save more."""
_READ_SECONDS = 0.25


def _evidence_seconds(load: PrefixLoad, spec: CacheSpec) -> float:
    """A large load that the model can share is judged within a small part of the time that computing would take.

    Bytes tell it from a small one, since an estimate in seconds grows on a busy machine just when hiccups do.
    """
    if not load.may_trim or len(load.pages) * spec.page_bytes < _LARGE_BYTES:
        return _EVIDENCE_SECONDS
    return min(_EVIDENCE_SECONDS, max(_LEAST_EVIDENCE_SECONDS, _EVIDENCE_SHARE * load.recompute_seconds))


class Race:
    """The model has the blocks below the floor, and the load has claimed all from the front on.

    Pages arrive out of order, so some between the two may be loaded already. Rather than wait for a late one, the
    model computes its way up to it, or begins at it and the load is cut short there, whichever is less work.
    The engine's thread calls `trim` and `give_up`, the loop all else.
    """

    def __init__(self, load: PrefixLoad, spec: CacheSpec, clock: Clock) -> None:
        self._clock, self._size = clock, spec.tokens_per_block
        self._evidence_seconds = _evidence_seconds(load, spec)
        self._link = Rate()
        self._lock = threading.Lock()
        self._start = self._floor = load.start // self._size
        self._front = self._cut = self._end = end = ceil_div(load.end, self._size)
        self._strays: set[int] = set()
        """Blocks that were claimed ahead of the front."""
        self._being_written: set[PageRef] = set()
        self._is_closed = False
        self._pages_per_block = len(load.pages) / (end - self._start)
        self._compute_seconds_per_block = load.recompute_seconds / (end - self._start)
        self._reading_since: float | None = None
        self._silent_since = math.inf
        self._pages_read = 0

    @property
    def num_trimmed_pages(self) -> int:
        """Those that are left to the model, at either end."""
        return round((self._floor - self._start + self._end - self._cut) * self._pages_per_block)

    def is_wanted(self, ref: PageRef) -> bool:
        return self._floor <= ref.block < self._cut

    def claim(self, refs: Iterable[PageRef]) -> set[PageRef]:
        """Those of `refs` that the load may write, until it has `written` them."""
        with self._lock:
            claimed = set() if self._is_closed else set(filter(self.is_wanted, refs))
            self._being_written |= claimed
            self._strays.update(ref.block for ref in claimed)
            self._move_front(self._front)
        return claimed

    def written(self, refs: Iterable[PageRef]) -> None:
        with self._lock:
            self._being_written.difference_update(refs)

    def end_at(self, block: int) -> None:
        """The load will bring nothing from `block` on."""
        with self._lock:
            self._move_front(block)

    def close(self) -> bool:
        """Refuse all further claims, unless a page is being written. Gives whether it did."""
        with self._lock:
            self._is_closed = not self._being_written
        return self._is_closed

    def trim(self, max_tokens: int) -> int:
        """Give the model the share of the gap that it would finish as the load finishes the rest. Gives its end."""
        with self._lock:
            gap = self._front - self._floor
            num_strays = sum(self._floor <= block < self._front for block in self._strays)
            load_seconds = self._seconds_to_load(gap - num_strays)
            share = load_seconds / (load_seconds + gap * self._compute_seconds_per_block) if load_seconds else 0
            if not self._cut_short(load_seconds) and share * load_seconds > WORTH_SECONDS:
                self._raise_floor(self._floor + self._models_blocks(gap, share), max_tokens // self._size)
            return self._floor * self._size

    def give_up(self, position: int) -> int:
        """Give the model the tokens before `position`, as far as no page of them is being written. Gives their end."""
        with self._lock:
            self._move_floor(position // self._size)
            return self._floor * self._size

    def begin_reading(self, link: Rate) -> None:
        """Pages that are read in place outrun any model, so only reads through the store are timed."""
        if self._reading_since is None:
            self._link = link
            self._reading_since = self._silent_since = self._clock()

    def count_read(self, num_pages: int) -> None:
        self._pages_read += num_pages
        self._silent_since = self._clock()

    def pages_for_a_read(self, first: int, most: int) -> int:
        """Reads grow from `first` pages. They stay short enough to show the link's rate, and to beat their deadline."""
        pages, seconds = min(most, max(first, self._pages_read)), self.seconds_per_page()
        return max(1, min(pages, int(_READ_SECONDS / seconds))) if seconds else pages

    def record(self) -> None:
        """Once all reads have returned. A skipped load only ages the evidence, so that the link is tried again."""
        if self._reading_since is not None:
            self._link.record(self._pages_read, self._elapsed)

    def seconds_per_page(self) -> float:
        """0 if unknown."""
        if self._elapsed >= self._evidence_seconds:
            return self._elapsed / max(1, self._pages_read)
        return self._link.seconds / max(1, self._link.units) if self._link.seconds >= self._evidence_seconds else 0

    @property
    def _elapsed(self) -> float:
        return 0 if self._reading_since is None else self._clock() - self._reading_since

    def _cut_short(self, load_seconds: float) -> bool:
        """Leave the model everything from the first late block on, if that is soonest. Gives whether it did."""
        late = next(block for block in count(self._floor) if block not in self._strays)
        rest = self._end - late
        if rest >= self._front - self._floor or load_seconds - rest * self._compute_seconds_per_block <= WORTH_SECONDS:
            return False
        self._cut = late
        self._move_front(late)
        return True

    def _raise_floor(self, target: int, max_blocks: int) -> None:
        if (self._end - target) * self._compute_seconds_per_block < _STEP_SECONDS:
            target = self._end
        self._move_floor(min(target, self._floor + max_blocks))

    def _move_floor(self, target: int) -> None:
        self._floor = max(self._floor, min([target, *(ref.block for ref in self._being_written)]))
        self._move_front(self._front)

    def _move_front(self, at_most: int) -> None:
        self._front = max(self._floor, min(self._front, at_most))
        while self._front > self._floor and self._front - 1 in self._strays:
            self._front -= 1
            self._strays.remove(self._front)

    def _seconds_to_load(self, blocks: int) -> float:
        """A link that has gone silent is expected to stay so for as long again, however fast it was before."""
        silence = self._clock() - self._silent_since
        at_least = silence if blocks and silence >= self._evidence_seconds else 0
        return max(at_least, blocks * self._pages_per_block * self.seconds_per_page())

    def _models_blocks(self, gap: int, share: float) -> int:
        if not self._pages_read and self._elapsed >= self._evidence_seconds:
            share = 1  # there is no telling how slow a link is that has brought nothing
        stake, seconds = _STAKE * max(self._elapsed, self._link.seconds), gap * self._compute_seconds_per_block
        return math.ceil(gap * (share if share * seconds <= stake else stake / seconds))
