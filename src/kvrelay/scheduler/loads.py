"""Reservations, from the connector's offer to the end of the load. Each reserved token is released once."""

from collections import Counter
from dataclasses import dataclass
from itertools import count

from kvrelay.cache.manager import CacheManager
from kvrelay.cache.table import PageTable
from kvrelay.connector.halves import KvCacheConnectorScheduler
from kvrelay.connector.values import NO_OFFER, ConnectorRequest, LoadReport, PrefixLoad
from kvrelay.core.eviction import Clock
from kvrelay.core.layout import PageRef
from kvrelay.core.request import CachedTokens, Source
from kvrelay.scheduler.pace import Pace
from kvrelay.scheduler.saves import PATIENCE_SECONDS
from kvrelay.scheduler.sequence import Sequence


@dataclass(frozen=True, slots=True)
class Reservation:
    """Tokens `start` to `end`. An empty one needs no release."""

    id: int
    request: ConnectorRequest
    start: int
    end: int
    is_async: bool


@dataclass(frozen=True, slots=True)
class Load:
    reservation: Reservation
    seq: Sequence
    table: PageTable
    pages: tuple[PageRef, ...]
    overdue_at: float

    @property
    def is_awaited(self) -> bool:
        """False once the request has ended or moved on."""
        return self.seq.table is self.table

    def arrived(self, report: LoadReport) -> list[PageRef]:
        return [
            ref
            for ref in self.pages
            if ref.block in report.arrived.get(ref.group, ()) and ref.page not in report.unsafe_pages
        ]

    def cached_tokens(self, report: LoadReport, resumed_at: int) -> CachedTokens:
        """Credit each block of the hit to where it really came from."""
        spec = self.reservation.request.spec
        size, loaded = spec.tokens_per_block, {ref.block for ref in self.arrived(report)}
        first_read = min(spec.skipped_blocks(group, resumed_at).stop for group in range(len(spec.groups)))
        tokens: Counter[str] = Counter()
        source: Source = "device"
        for block in reversed(range(spec.blocks_for(resumed_at))):
            if block in loaded:
                source = report.sources.get(block, "pool")
            elif block >= first_read or block * size < self.reservation.start:
                source = "device"
            # Otherwise no group reads the block, and it is owed to the window that made it needless.
            tokens[source] += min(size, resumed_at - block * size)
        return CachedTokens(**tokens)


class Loads:
    def __init__(self, cache: CacheManager, connector: KvCacheConnectorScheduler | None, pace: Pace, clock: Clock):
        self._cache, self._connector, self._pace, self._clock = cache, connector, pace, clock
        self._ids = count()
        self._asked_since: dict[int, float] = {}
        self._open: dict[int, Load] = {}
        self._undelivered: list[PrefixLoad] = []

    def __len__(self) -> int:
        return len(self._open)

    def reserve(self, seq: Sequence, start: int) -> Reservation | None:
        """What the connector can add to a local hit of `start` tokens, or None if it cannot say yet."""
        request, reservation_id = self._view(seq), next(self._ids)
        if self._connector is None or not seq.may_load or start >= request.max_tokens:
            return Reservation(reservation_id, request, start, start, False)
        offer = self._connector.reserve_prefix(request, start, reservation_id)
        if offer is None:
            if self._clock() < self._asked_since.setdefault(seq.id, self._clock()) + PATIENCE_SECONDS:
                return None
            offer, seq.may_load = NO_OFFER, False
        self._asked_since.pop(seq.id, None)
        offered, size = start + max(0, offer.num_tokens), self._cache.spec.tokens_per_block
        end = request.max_tokens if offered >= request.max_tokens else offered // size * size
        self.release(Reservation(reservation_id, request, end, offered, offer.is_async))
        return Reservation(reservation_id, request, start, end, offer.is_async)

    def release(self, reservation: Reservation) -> None:
        if self._connector and reservation.start < reservation.end:
            self._connector.release_prefix_reservation(
                reservation.request, reservation.id, reservation.start, reservation.end
            )

    def accept(self, reservation: Reservation, seq: Sequence, table: PageTable, holes: list[PageRef]) -> None:
        assert self._connector is not None
        pages = self._cache.fill(table, holes)
        for ref in pages:
            self._cache.pool.hold(ref.page)
        start, end = reservation.start, reservation.end
        recompute_seconds = self._pace.seconds_for(end - start)
        overdue_at = self._clock() + PATIENCE_SECONDS + recompute_seconds
        self._open[reservation.id] = Load(reservation, seq, table, pages, overdue_at)
        self._undelivered.append(
            PrefixLoad(reservation.id, seq.id, start, end, reservation.is_async, pages, recompute_seconds)
        )
        self._connector.update_state_after_alloc(reservation.request, pages)

    def take(self) -> tuple[PrefixLoad, ...]:
        loads, self._undelivered = tuple(self._undelivered), []
        return loads

    def find(self, report: LoadReport) -> Load | None:
        """None for a report that is late or repeated: its pages may be somebody else's by now."""
        return self._open.get(report.reservation_id)

    def publish(self, load: Load, report: LoadReport) -> None:
        """What arrived is cached like any other page, even if its request is gone."""
        for ref in load.arrived(report):
            self._cache.retention.publish(load.table, ref)
            self._cache.retention.reuse(load.table.content, ref)
        for ref in load.pages:
            if ref.page in report.unsafe_pages:
                self._cache.pool.quarantine(ref.page)

    def close(self, load: Load) -> None:
        del self._open[load.reservation.id]
        self._cache.pool.release(ref.page for ref in reversed(load.pages))
        self.release(load.reservation)

    def overdue(self) -> list[Load]:
        now = self._clock()
        return [load for load in self._open.values() if now >= load.overdue_at]

    def request_finished(self, seq: Sequence) -> None:
        self._asked_since.pop(seq.id, None)
        if self._connector:
            self._connector.request_finished(self._view(seq))

    def _view(self, seq: Sequence) -> ConnectorRequest:
        prefix, cache = seq.content.prefix, self._cache
        is_local = cache.has_page(seq.content)
        return ConnectorRequest(seq.id, seq.attempt, prefix.hashes, prefix.num_tokens, cache.spec, is_local)
