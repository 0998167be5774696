"""Checks a connector at start-up, and gives the scheduler one protocol for both styles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from kvrelay.connector.halves import KvCacheConnectorScheduler, KvCacheConnectorWorker
from kvrelay.connector.values import ConnectorRequest, Offer, SchedulerOutput
from kvrelay.core.layout import PageRef
from kvrelay.errors import ConfigError
from kvrelay.pool.steering import PoolSteering

Trim = Callable[[int, int], int]
"""As `trim_prefix_load`."""


@dataclass(frozen=True, slots=True)
class Connector:
    scheduler: KvCacheConnectorScheduler
    """Always speaks in reservations."""
    worker: KvCacheConnectorWorker
    uses_layer_hooks: bool
    has_meta: Callable[[], bool]
    vet: Callable[[Sequence[PageRef]], list[PageRef]] = list
    """Gives those of the pages that arrived which may be used, for a connector that is not known to check them."""
    steering: PoolSteering | None = None
    trim_on_all_ranks: Trim | None = None
    """The scheduler half can speak only for rank 0."""

    @property
    def is_lower_tier(self) -> bool:
        """It takes pages as the cache evicts them. Any other connector is a pool, which shares them."""
        return self.scheduler.save_when == "evicted"

    @property
    def asks_late(self) -> bool:
        return isinstance(self.scheduler, QueryAdapter)


def join(scheduler: KvCacheConnectorScheduler, worker: KvCacheConnectorWorker) -> Connector:
    """Refuse half a protocol: it would leak reservations, or hold pages for ever."""
    reserves = _implements(scheduler, "reserve_prefix") or _implements(scheduler, "release_prefix_reservation")
    queries = _implements(scheduler, "get_num_new_matched_tokens")
    required: list[tuple[object, str]] = []
    if reserves:
        required += [(scheduler, "reserve_prefix"), (scheduler, "release_prefix_reservation")]
    if reserves or queries:
        required += [(worker, "start_load_kv"), (worker, "get_finished_prefix_loads")]
    if scheduler.save_when != "never" and not worker.capacity_only:
        required.append((worker, "get_finished"))
    missing = [f"{type(half).__name__}.{name}" for half, name in required if not _implements(half, name)]
    if missing:
        hint = '; one that saves nothing sets save_when = "never"' if missing[-1].endswith("get_finished") else ""
        raise ConfigError(f"the connector implements only part of its protocol, and lacks {', '.join(missing)}{hint}")
    has_hooks = _implements(worker, "wait_for_layer_load") or _implements(worker, "save_kv_layer")
    has_meta = scheduler.has_meta if _implements(scheduler, "has_meta") else lambda: False
    return Connector(QueryAdapter(scheduler) if queries and not reserves else scheduler, worker, has_hooks, has_meta)


def _implements(half: object, name: str) -> bool:
    base = KvCacheConnectorScheduler if isinstance(half, KvCacheConnectorScheduler) else KvCacheConnectorWorker
    return getattr(type(half), name) is not getattr(base, name)


class QueryAdapter(KvCacheConnectorScheduler):
    """Turns `get_num_new_matched_tokens` into reservations, and hands back what is not loaded."""

    def __init__(self, inner: KvCacheConnectorScheduler) -> None:
        self._inner = inner
        self._loading: set[int] = set()
        self.save_when = inner.save_when

    def reserve_prefix(self, request: ConnectorRequest, num_computed_tokens: int, reservation_id: int) -> Offer:
        return Offer(*self._inner.get_num_new_matched_tokens(request, num_computed_tokens))

    def release_prefix_reservation(self, request: ConnectorRequest, reservation_id: int, start: int, end: int) -> None:
        if reservation_id in self._loading:
            self._loading.remove(reservation_id)
        else:
            self._inner.cancel_load(request, start, end)

    def update_state_after_alloc(self, request: ConnectorRequest, pages: Sequence[PageRef]) -> None:
        self._inner.update_state_after_alloc(request, pages)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Any:
        self._loading.update(load.reservation_id for load in scheduler_output.prefix_loads)
        return self._inner.build_connector_meta(scheduler_output)

    def request_finished(self, request: ConnectorRequest) -> None:
        self._inner.request_finished(request)

    def reset_cache(self) -> None:
        self._inner.reset_cache()
