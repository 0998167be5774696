"""Loads, from the connector's offer until the request goes on with what arrived.

Each reserved token is released exactly once.
"""

import logging
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from operator import attrgetter

from kvrelay.connector.halves import KvCacheConnectorScheduler
from kvrelay.connector.values import NO_OFFER, PATIENCE_SECONDS, ConnectorRequest, LoadReport, PrefixLoad
from kvrelay.core.eviction import Clock
from kvrelay.core.layout import PageRef
from kvrelay.core.request import CachedTokens, Source
from kvrelay.core.stats import LOADED_BYTES
from kvrelay.engine.cache.manager import CacheManager, Hole
from kvrelay.engine.cache.table import PageTable
from kvrelay.engine.handoff.orders import Take
from kvrelay.engine.scheduler.batch import StepsInFlight
from kvrelay.engine.scheduler.connector import Connector, Trim
from kvrelay.engine.scheduler.estimator import PrefillEstimator
from kvrelay.engine.scheduler.images import Images
from kvrelay.engine.scheduler.sequence import Sequence

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Reservation:
    """Tokens `start` to `end`. An empty one needs no release."""

    id: int
    request: ConnectorRequest
    start: int
    end: int
    is_async: bool
    ticket: str | None = None
    """If set, a context server has the tokens, and the connector knows nothing of this."""
    seen: int = 0
    """As in `Offer`."""


@dataclass(slots=True)
class Load:
    reservation: Reservation
    seq: Sequence
    table: PageTable
    pages: tuple[PageRef, ...]
    began_at: float
    overdue_at: float
    may_trim: bool
    trimmed_to: int
    """The model computes the tokens from the reservation's start to here."""

    @property
    def is_awaited(self) -> bool:
        """False once the request has ended or moved on."""
        return self.seq.table is self.table and self.seq.is_loading

    @property
    def was_trimmed(self) -> bool:
        return self.trimmed_to > self.reservation.start

    def hand_over(self, position: int) -> None:
        """Have the model compute the tokens before `position`, which the load no longer writes."""
        seq, reservation, size = self.seq, self.reservation, self.reservation.request.spec.tokens_per_block
        seq.load_start = self.trimmed_to = max(self.trimmed_to, min(position // size * size, reservation.end))
        if self.was_trimmed:
            seq.note_miss("outrun", reservation.start)
        if self.trimmed_to == reservation.end:  # the rest of the prompt needs no step of its own
            seq.is_loading = False
            seq.count_cached(CachedTokens(device=reservation.start), is_final=True)

    def owed(self) -> tuple[PageRef, ...]:
        first = self.trimmed_to // self.reservation.request.spec.tokens_per_block if self.was_trimmed else 0
        return self.pages[bisect_left(self.pages, first, key=attrgetter("block")) :]

    def arrived(self, report: LoadReport) -> list[PageRef]:
        return [
            ref
            for ref in self.owed()
            if ref.block in report.arrived.get(ref.group, ()) and ref.page not in report.unsafe_pages
        ]

    def cached_tokens(self, arrived: list[PageRef], report: LoadReport, resumed_at: int) -> CachedTokens:
        """Credit each block of the hit to where it really came from."""
        spec = self.reservation.request.spec
        if self.reservation.ticket:  # it was computed for this very request, so it is no hit
            return CachedTokens(device=min(self.reservation.start, resumed_at))
        size, loaded = spec.tokens_per_block, {ref.block for ref in arrived}
        is_one_run = resumed_at == self.reservation.end == self.reservation.start + len(loaded) * size
        if is_one_run and not (report.sources or spec.sliding_groups):  # most hits, which need no walk over blocks
            return CachedTokens(device=self.reservation.start, pool=len(loaded) * size)
        first_read = min(spec.skipped_blocks(group, resumed_at).stop for group in range(len(spec.groups)))
        tokens: defaultdict[str, int] = defaultdict(int)
        source: Source = "device"
        start, end = self.reservation.start, resumed_at
        for block in reversed(range(spec.blocks_for(resumed_at))):
            position = block * size
            if not start <= position < self.trimmed_to:
                if block in loaded:
                    source = report.sources.get(block, "pool")
                elif block >= first_read or position < start:
                    source = "device"
                # Otherwise no group reads the block, and it is owed to the window that made it needless.
                tokens[source] += end - position
            end = position
        return CachedTokens(**tokens)


class Loads:
    def __init__(
        self,
        cache: CacheManager,
        connector: KvCacheConnectorScheduler | None,
        estimator: PrefillEstimator,
        clock: Clock,
        trim: Trim | None,
        images: Images | None,
    ) -> None:
        self._cache, self._connector, self._estimator, self._clock = cache, connector, estimator, clock
        self._trim, self._images = trim, images
        self._ids = count()
        self._loaded_pages: Counter[str] = Counter()
        self._asked_since: dict[int, float] = {}
        self._open: dict[int, Load] = {}
        self._undelivered: list[PrefixLoad] = []
        self._undelivered_takes: list[Take] = []

    def __len__(self) -> int:
        return len(self._open)

    def stats(self) -> dict[str, float]:
        size = self._cache.spec.page_bytes
        return {LOADED_BYTES.key(tier): pages * size for tier, pages in self._loaded_pages.items()}

    def sequences(self) -> list[Sequence]:
        """A load may outlive its request."""
        return [load.seq for load in self._open.values()]

    def reserve(self, seq: Sequence, start: int, *, is_alone: bool = False) -> Reservation | None:
        """What the connector can add to a local hit of `start` tokens, or None if it cannot say yet."""
        seq.content.begun_at = seq.content.begun_at or self._clock()
        request, reservation_id = self._view(seq, is_alone=is_alone), next(self._ids)
        if not (self._connector or seq.ticket) or not seq.may_load or start >= request.max_tokens:
            return Reservation(reservation_id, request, start, start, False)
        if seq.ticket or self._connector is None:
            return Reservation(reservation_id, request, start, request.max_tokens, True, seq.ticket)
        asked_at = self._clock()
        offer = self._connector.reserve_prefix(request, start, reservation_id)
        if offer is None:
            if self._clock() < self._asked_since.setdefault(seq.id, asked_at) + PATIENCE_SECONDS:
                return None
            offer, seq.may_load = NO_OFFER, False
            seq.note_miss("pool_unavailable", start)
        asked_at = self._asked_since.pop(seq.id, asked_at)
        seq.lookup = seq.lookup or seq.phase(asked_at, self._clock())
        offered, size = start + max(0, offer.num_tokens), self._cache.spec.tokens_per_block
        end = request.max_tokens if offered >= request.max_tokens else offered // size * size
        self.release(Reservation(reservation_id, request, end, offered, offer.is_async))
        return Reservation(reservation_id, request, start, end, offer.is_async, seen=offer.seen)

    def release(self, reservation: Reservation) -> None:
        if self._connector and reservation.start < reservation.end and not reservation.ticket:
            self._connector.release_prefix_reservation(
                reservation.request, reservation.id, reservation.start, reservation.end
            )

    def accept(self, reservation: Reservation, seq: Sequence, table: PageTable, holes: list[Hole]) -> None:
        pages = self._cache.fill(table, holes)
        for ref in pages:
            self._cache.allocator.hold(ref.page)
        start, end = reservation.start, reservation.end
        seconds = self._estimator.seconds_for(range(start, end))
        seconds += self._images.seconds_for(seq, start, end) if self._images else 0
        # A tier is never weighed against the model: it is local, and is there so that nothing is computed twice.
        # Nor is a hand-off, which is there so that this server's streams see no prefill.
        may_skip = self._estimator.is_known and not (self._cache.allocator.spills or reservation.ticket)
        may_trim = may_skip and not seq.whole_images and self._can_be_shared(reservation, pages)
        overdue_at = self._clock() + PATIENCE_SECONDS + seconds
        self._open[reservation.id] = Load(reservation, seq, table, pages, self._clock(), overdue_at, may_trim, start)
        load = PrefixLoad(
            reservation.id,
            seq.id,
            start,
            end,
            reservation.is_async,
            pages,
            seconds,
            may_skip,
            may_trim,
            seq.content.tenant,
        )
        if reservation.ticket:
            self._undelivered_takes.append(Take(reservation.ticket, load))
        elif self._connector:
            self._undelivered.append(load)
            self._connector.update_state_after_alloc(reservation.request, pages)

    def _can_be_shared(self, reservation: Reservation, pages: tuple[PageRef, ...]) -> bool:
        """Computing from the start needs a page of the request's own for every block on the way."""
        spec = self._cache.spec
        every_page = spec.blocks_for(reservation.end - reservation.start) * len(spec.groups)
        has_every_page = not (spec.sliding_groups or spec.state_groups) and len(pages) == every_page
        return bool(self._trim) and reservation.is_async and has_every_page

    def trim(self, budget: int) -> None:
        """Let slow loads hand their first tokens to the model, no more than one step can take."""
        size = self._cache.spec.tokens_per_block
        for load in self._open.values():
            seq = load.seq
            # Only between its chunks, so that each share is decided on the latest rates.
            if self._trim and load.may_trim and load.is_awaited and seq.num_settled == load.trimmed_to:
                load.hand_over(self._trim(load.reservation.id, max(size, budget)))
                budget -= seq.num_runnable
            if budget <= 0:
                return

    def take(self) -> tuple[PrefixLoad, ...]:
        loads, self._undelivered = tuple(self._undelivered), []
        return loads

    def take_handoffs(self) -> tuple[Take, ...]:
        takes, self._undelivered_takes = tuple(self._undelivered_takes), []
        return takes

    def find(self, report: LoadReport) -> Load | None:
        """None for a report that is late or repeated: its pages may be somebody else's by now."""
        return self._open.get(report.reservation_id)

    def publish(self, load: Load, arrived: list[PageRef], report: LoadReport) -> None:
        """What arrived is cached like any other page, even if its request is gone."""
        self._cache.retention.publish_loaded(load.table.content, arrived)
        load.seq.load = load.seq.load or load.seq.phase(load.began_at, self._clock())
        if not load.reservation.ticket:
            self._loaded_pages.update([report.sources.get(ref.block, "pool") for ref in arrived])
        for ref in load.pages if report.unsafe_pages else ():
            if ref.page in report.unsafe_pages:
                self._cache.allocator.quarantine(ref.page)

    def close(self, load: Load) -> None:
        del self._open[load.reservation.id]
        self._cache.allocator.release([ref.page for ref in reversed(load.pages)])
        self.release(load.reservation)

    def overdue(self) -> list[Load]:
        now = self._clock()
        return [load for load in self._open.values() if now >= load.overdue_at]

    def request_finished(self, seq: Sequence) -> None:
        self._asked_since.pop(seq.id, None)
        if self._connector:
            self._connector.request_finished(self._view(seq))

    def _view(self, seq: Sequence, *, is_alone: bool = False) -> ConnectorRequest:
        prefix, cache = seq.content.prefix, self._cache
        is_local, seconds = cache.has_page(seq.content), self._estimator.seconds_for(range(prefix.num_tokens))
        retention = seq.content.request.retention
        return ConnectorRequest(
            seq.id,
            seq.attempt,
            prefix.hashes,
            prefix.num_tokens,
            seconds,
            cache.spec,
            is_local,
            retention,
            seq.content.tenant,
            is_alone,
            seq.content.snapshot_at,
        )


class Resumption:
    def __init__(
        self, cache: CacheManager, loads: Loads, in_flight: StepsInFlight, connector: Connector | None
    ) -> None:
        self._vet = connector.vet if connector else list
        self._cache, self._loads, self._in_flight = cache, loads, in_flight
        self._held_back: dict[int, LoadReport] = {}
        """Of loads that ended before the model had computed its share of them."""

    def take_reports(self, reports: Iterable[LoadReport]) -> None:
        """Also looks again at those that were held back."""
        reports, self._held_back = [*self._held_back.values(), *reports], {}
        for report in reports:
            load = self._loads.find(report)
            if load and load.may_trim and load.is_awaited:
                load.hand_over(report.trimmed_to)
            if load and load.is_awaited and load.seq.num_settled < load.trimmed_to:
                self._held_back.setdefault(report.reservation_id, report)
            elif load:
                arrived = self._vet(load.arrived(report))
                self._loads.publish(load, arrived, report)
                if load.is_awaited:
                    self._resume(load, arrived, report)
                self._loads.close(load)

    def give_up_overdue(self) -> None:
        """The load stays open, and keeps its pages, since the connector may still write to them."""
        for load in self._loads.overdue():
            seq, start = load.seq, load.reservation.start
            if load.is_awaited:
                log.warning("request %d: the connector has not reported its load; recomputing", seq.id)
                seq.may_load = False
                self._match_afresh(seq, start)
                seq.note_miss("load_failed", seq.num_settled)
                seq.count_cached(CachedTokens(device=min(start, seq.num_settled)), is_final=load.was_trimmed)

    def _resume(self, load: Load, arrived: list[PageRef], report: LoadReport) -> None:
        seq, is_complete = load.seq, len(arrived) == len(load.owed())
        seq.may_load = is_complete  # what failed once is recomputed, even if the store still lists it
        if is_complete and not load.reservation.is_async and self._in_flight.has_chunk_of(seq):
            seq.is_loading = False  # the step that was launched on these pages stands
        elif is_complete and load.reservation.is_async and not load.was_trimmed:
            seq.resume(load.table, load.reservation.end)
            load.table.num_published = load.reservation.end // self._cache.spec.tokens_per_block
        else:
            self._match_afresh(seq, load.reservation.end)
        if seq.num_settled < load.reservation.end:
            seq.note_miss("outrun" if report.was_skipped else "load_failed", seq.num_settled)
        seq.count_cached(load.cached_tokens(arrived, report, seq.num_settled), is_final=load.was_trimmed)

    def _match_afresh(self, seq: Sequence, loaded_tokens: int) -> None:
        """Resume at the longest prefix that every group can serve, by the same rule as on admission."""
        limit = seq.content.prefix.num_tokens if self._cache.reuses else loaded_tokens
        num_tokens = self._cache.match(seq.content, limit)
        table, _ = self._cache.attach(seq.content, num_tokens)
        self._in_flight.release_table(seq)
        seq.resume(table, num_tokens)
