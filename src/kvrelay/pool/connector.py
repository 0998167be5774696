"""The pool connector's two halves. They use the public connector API and nothing else of the engine."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace

from kvrelay.config.connector import PoolConfig
from kvrelay.config.sizes import MIB
from kvrelay.connector import (
    ASK_AGAIN,
    NO_OFFER,
    ConnectorContext,
    ConnectorRequest,
    KvCacheConnectorScheduler,
    KvCacheConnectorWorker,
    KvCacheLayout,
    LoadReport,
    Offer,
    PageRef,
    PrefixLoad,
    SchedulerOutput,
)
from kvrelay.pool.background import Background, drain
from kvrelay.pool.client import StoreClient
from kvrelay.pool.heads import renew_heads
from kvrelay.pool.keys import KeySpace
from kvrelay.pool.load_state import LoadState
from kvrelay.pool.loader import Loader
from kvrelay.pool.lookups import Lookups
from kvrelay.pool.memory import HostMemory, PageMover, Pinner
from kvrelay.pool.route import Route
from kvrelay.pool.saver import Saver
from kvrelay.pool.staging import Staging
from kvrelay.pool.stores.protocol import Store

log = logging.getLogger(__name__)

_BYTES_PER_CALL = 32 * MIB
_MAX_CELLS = 4096
_MAX_RENEWALS = 1024
_CLOSE_SECONDS = 2.0
_SLOW_INDEX_SECONDS = 0.5
"""An index this late is in trouble, though its breaker may not have tripped yet."""


@dataclass(frozen=True, slots=True)
class Device:
    """What the pool needs of the device that holds the cache."""

    mover: Callable[[KvCacheLayout], PageMover]
    pinner: Pinner
    auto_staging_bytes: int


class PoolWorker(KvCacheConnectorWorker):
    shed_after_seconds = 0.1
    """A backlog younger than this is a store keeping up, and is worth waiting for."""
    own_write_seconds = 0.0
    """How long a lookup waits for pages that have left the cache and are not in the store yet."""

    def __init__(
        self,
        context: ConnectorContext,
        config: PoolConfig,
        store: Store,
        device: Device,
        background: Background,
        *,
        in_place: bool = False,
    ) -> None:
        super().__init__(context)
        self.capacity_only = config.role == "capacity"
        self.config, self.background = config, background
        self.keys = KeySpace(context, config.namespace, config.model_key)
        self.client = StoreClient(store, background, context.spec.page_bytes, config.load_timeout_ms / 1000)
        self._store, self._device, self._in_place = store, device, in_place
        self._reports: deque[LoadReport] = deque()
        self._loading: dict[int, LoadState] = {}
        self._let_go: deque[int] = deque()
        self._loader: Loader | None = None
        self._saver: Saver | None = None
        # Each pair is a count of work begun, kept by the engine's thread, and of work ended, kept by the loop.
        self._saves_begun = 0
        self._renewals_begun = self._renewals_ended = 0
        background.start(self.client.watch())
        if config.stats_interval:
            background.start(self._log_figures(config.stats_interval))

    def register_kv_cache_layout(self, layout: KvCacheLayout) -> None:
        config, stride = self.config, layout.spec.page_stride_bytes
        size = self._device.auto_staging_bytes if config.staging_buffer_bytes == "auto" else config.staging_buffer_bytes
        count = max(2, min(_MAX_CELLS, size // stride))
        self._memory = HostMemory.allocate(count * stride, self._device.pinner)
        self._store.register(self._memory.address, self._memory.size)
        if self._in_place:
            self._store.register(layout.region.address, layout.region.num_pages * stride)
        cells = range(self._memory.address, self._memory.address + self._memory.size, stride)
        mover, per_call = self._device.mover(layout), max(1, min(config.transfer_batch_size, _BYTES_PER_CALL // stride))

        def route(own_cells: range) -> Route:
            staging = Staging(own_cells)
            return Route(self.client, self.keys, self.background, mover, layout, staging, per_call, self._in_place)

        # Half each, so that saves stuck in the store cannot starve loads.
        self._loader = Loader(route(cells[: count // 2]), config.async_load_workers, config.transfer_batch_size)
        self._saver = Saver(route(cells[count // 2 :]), self.shed_after_seconds, self._let_go.extend)

    def start_load_kv(self, meta: SchedulerOutput) -> None:
        assert self._saver is not None
        loads = [(load, self._start_load(load)) for load in meta.prefix_loads]
        if meta.saves:
            self._saves_begun += len(meta.saves)
            self.background.start(self._saver.add(meta.saves))
        if meta.blocking_saves:
            self.background.start(self._saver.give_way(meta.blocking_saves, meta.pages_wanted))
        for load, ended in loads:
            if not load.is_async:
                self.background.wait(ended)

    def trim(self, reservation_id: int, max_tokens: int) -> int:
        state = self._loading.get(reservation_id)
        end = state.race.trim(max_tokens) if state else 0
        if state and state.race.num_trimmed_pages:
            self.background.loop.call_soon_threadsafe(state.end_if_done)
        return end

    async def before_lookup(self, keys: list[str]) -> None:
        if self._saver and self.own_write_seconds:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._saver.until_written(keys), self.own_write_seconds)

    def renew_heads(self, request: ConnectorRequest) -> None:
        if request.max_tokens and self._renewals_begun - self._renewals_ended < _MAX_RENEWALS:
            self._renewals_begun += 1
            self.background.start(self._renew_heads(request))

    def get_finished_prefix_loads(self) -> list[LoadReport]:
        return drain(self._reports)

    def get_finished(self) -> list[int]:
        return drain(self._let_go)

    def is_healthy(self) -> bool:
        return self.client.breakers.all_closed and self.client.index_lag < _SLOW_INDEX_SECONDS

    def stats(self) -> dict[str, float]:
        if self._loader is None or self._saver is None:
            return self.client.figures.metrics()
        # Read first: once it is 0, the counters that are read after it are final.
        pending = self._saves_begun - self._saver.num_ended + self._renewals_begun - self._renewals_ended
        quarantined = (self._loader.num_quarantined + self._saver.num_quarantined) * self.context.spec.page_bytes
        return {**self.client.figures.metrics(), "pool_saves_pending": pending, "quarantined_bytes": quarantined}

    def shutdown(self) -> None:
        is_quiet = self.background.wait(self.background.start(self._fall_quiet()))
        self.background.stop()
        self._store.close(in_use=not is_quiet)

    def _start_load(self, load: PrefixLoad) -> Future[None]:
        assert self._loader is not None
        state = self._loading[load.reservation_id] = self._loader.prepare(load)
        return self.background.start(self._load(self._loader, state))

    async def _load(self, loader: Loader, state: LoadState) -> None:
        self._reports.append(await loader.load(state))
        del self._loading[state.load.reservation_id]
        self.context.wake()

    async def _renew_heads(self, request: ConnectorRequest) -> None:
        assert self._saver is not None
        try:
            await asyncio.sleep(0.005)  # the request's last pages are offered just after it ends
            await self._saver.catch_up()
            await renew_heads(self.client, self.keys, request)
        finally:
            self._renewals_ended += 1

    async def _fall_quiet(self) -> bool:
        """Whether the store is answering, and no call is left in it."""
        was_up = self.client.close()
        deadline = self.client.now() + _CLOSE_SECONDS
        while was_up and self.client.calls_in_progress and self.client.now() < deadline:
            await asyncio.sleep(0.01)
        return was_up and not self.client.calls_in_progress

    async def _log_figures(self, interval: float) -> None:
        while True:
            await asyncio.sleep(interval)
            log.info("pool: %s", self.client.figures.summary())


class PoolScheduler(KvCacheConnectorScheduler):
    slow_lookup_seconds = _SLOW_INDEX_SECONDS

    def __init__(self, context: ConnectorContext, worker: PoolWorker) -> None:
        super().__init__(context)
        self._worker, self._config = worker, worker.config
        self.save_when = "computed" if self._config.saves else "never"
        self.lookups = Lookups(worker.client, worker.keys, worker.background, worker.before_lookup, context.wake)

    def reserve_prefix(self, request: ConnectorRequest, num_computed_tokens: int, reservation_id: int) -> Offer | None:
        if not (self._config.loads and self._worker.client.breakers.index_is_up):
            return NO_OFFER
        stored = self.lookups.stored(request, num_computed_tokens)
        if stored is None:
            patience = max(self.slow_lookup_seconds, request.recompute_seconds)
            return NO_OFFER if self.lookups.is_overdue(request, patience) else ASK_AGAIN
        end = request.longest_prefix(lambda group, block: (group, block) in stored) if stored else 0
        return Offer(max(0, end - num_computed_tokens), self._config.async_load)

    def release_prefix_reservation(self, request: ConnectorRequest, reservation_id: int, start: int, end: int) -> None:
        """A lease cannot be given back. It lapses once it is no longer renewed."""

    def update_state_after_alloc(self, request: ConnectorRequest, pages: Sequence[PageRef]) -> None:
        self.lookups.forget(request)

    def trim_prefix_load(self, reservation_id: int, max_tokens: int) -> int:
        return self._worker.trim(reservation_id, max_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> SchedulerOutput:
        return replace(scheduler_output, chunks=())  # which would otherwise travel to every rank

    def request_finished(self, request: ConnectorRequest) -> None:
        self.lookups.forget(request)
        if self.save_when != "evicted":
            self._worker.renew_heads(request)
