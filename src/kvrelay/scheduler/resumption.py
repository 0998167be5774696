"""Lets a request go on once its load has ended, with whatever arrived."""

import logging
from collections.abc import Iterable

from kvrelay.cache.manager import CacheManager
from kvrelay.connector.protocol import Connector
from kvrelay.connector.values import LoadReport
from kvrelay.core.layout import PageRef
from kvrelay.core.request import CachedTokens
from kvrelay.scheduler.batch import StepsInFlight
from kvrelay.scheduler.loads import Load, Loads
from kvrelay.scheduler.sequence import Sequence

log = logging.getLogger(__name__)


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
        seq.count_cached(load.cached_tokens(arrived, report, seq.num_settled), is_final=load.was_trimmed)

    def _match_afresh(self, seq: Sequence, loaded_tokens: int) -> None:
        """Resume at the longest prefix that every group can serve, by the same rule as on admission."""
        limit = seq.content.prefix.num_tokens if self._cache.reuses else loaded_tokens
        num_tokens = self._cache.match(seq.content, limit)
        table, _ = self._cache.attach(seq.content, num_tokens)
        self._in_flight.release_table(seq)
        seq.resume(table, num_tokens)
