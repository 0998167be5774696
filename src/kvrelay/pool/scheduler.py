"""The pool's deciding half: it says how much of a prompt can be loaded, and moves no bytes."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from kvrelay.connector import (
    ASK_AGAIN,
    NO_OFFER,
    ConnectorRequest,
    KvCacheConnectorScheduler,
    Offer,
    PageRef,
    SchedulerOutput,
)
from kvrelay.pool.background import drain
from kvrelay.pool.connection import Connection
from kvrelay.pool.lookups import Lookups, Stored
from kvrelay.pool.orders import PoolOrders, UsedPrefix

_MAX_RENEWALS = 1024


class PoolScheduler(KvCacheConnectorScheduler):
    def __init__(self, connection: Connection, *, locates: bool = False) -> None:
        """With `locates`, a lookup also finds where its pages are, for a worker that shares `connection`."""
        super().__init__(connection.context)
        self._connection, self._client, self._config = connection, connection.client, connection.config
        self.save_when = "computed" if self._config.saves else "never"
        self.lookups = Lookups(connection, locates=locates)
        self._renewals: deque[UsedPrefix] = deque(maxlen=_MAX_RENEWALS)

    def reserve_prefix(self, request: ConnectorRequest, num_computed_tokens: int, reservation_id: int) -> Offer | None:
        if not (self._config.loads and self._client.breakers.index_is_up):
            return NO_OFFER
        stored = self.lookups.stored(request, num_computed_tokens)
        if stored is None:
            patience = max(self._connection.slow_index_seconds, request.recompute_seconds)
            return NO_OFFER if self.lookups.is_overdue(request, patience) else ASK_AGAIN
        end = request.longest_prefix(lambda group, block: (group, block) in stored) if stored else 0
        seen = _kv_prefix(request, stored) if request.spec.state_groups else 0
        is_async = self._config.async_load and not self._goes_by_layer(request)
        return Offer(max(0, end - num_computed_tokens), is_async, seen)

    def release_prefix_reservation(self, request: ConnectorRequest, reservation_id: int, start: int, end: int) -> None:
        """A lease cannot be given back. It lapses once it is no longer renewed."""

    def update_state_after_alloc(self, request: ConnectorRequest, pages: Sequence[PageRef]) -> None:
        if located := self.lookups.located(request, pages):
            self._connection.located[request.request_id] = located._replace(by_layer=self._goes_by_layer(request))
        self.lookups.forget(request)

    def trim_prefix_load(self, reservation_id: int, max_tokens: int) -> int:
        state = self._connection.loads.get(reservation_id)
        if state is None or not state.load.may_trim:
            return 0
        end = state.race.trim(max_tokens)
        if state.race.num_trimmed_pages:
            self._connection.background.loop.call_soon_threadsafe(state.end_if_done)
        return end

    def has_meta(self) -> bool:
        return bool(self._renewals)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> PoolOrders:
        output, loads = scheduler_output, scheduler_output.prefix_loads
        if self._config.wait_for_pool:
            loads = tuple(replace(load, may_skip=False, may_trim=False) for load in loads)
        return PoolOrders(loads, output.saves, output.pages_wanted, output.blocking_saves, tuple(drain(self._renewals)))

    def request_finished(self, request: ConnectorRequest) -> None:
        self.lookups.forget(request)
        if request.max_tokens and self.save_when != "evicted":
            hashes, snapshot_at = tuple(request.block_hashes), request.snapshot_at if self._config.saves else 0
            self._renewals.append(
                UsedPrefix(hashes, request.max_tokens, request.retention, request.tenant, snapshot_at)
            )

    def _goes_by_layer(self, request: ConnectorRequest) -> bool:
        """A step that waits for its pages would hold up every other request, and must not depend on a peer."""
        return self._connection.loads_by_layer and request.is_alone and self.lookups.is_located(request)


def _kv_prefix(request: ConnectorRequest, stored: Stored) -> int:
    spec = request.spec.without_state
    return spec.longest_prefix(request.max_tokens, lambda *page: page in stored or request.is_local(*page))
