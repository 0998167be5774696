"""The pool's worker half: it carries out the orders of the deciding half, on one rank's memory."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress

from kvrelay.connector import KvCacheConnectorWorker, KvCacheLayout, LoadReport, PrefixLoad
from kvrelay.core.layout import ceil_div
from kvrelay.core.stats import EVICTED_PAGES
from kvrelay.errors import ConfigError
from kvrelay.pool.background import drain
from kvrelay.pool.connection import Connection
from kvrelay.pool.context import TransferContext
from kvrelay.pool.layerwise import LayerwiseCopy, PieceMover
from kvrelay.pool.load_state import LoadState
from kvrelay.pool.loader import Loader
from kvrelay.pool.memory import Device, HostMemory, Layout, Staging
from kvrelay.pool.orders import PoolOrders, UsedPrefix
from kvrelay.pool.retention import keep_prefix
from kvrelay.pool.saver import Saver, count_writes
from kvrelay.pool.stores.base import StoreError
from kvrelay.pool.superseded import remove_superseded, wait_for_other_ranks
from kvrelay.system.sizes import MIB

_BYTES_PER_CALL = 32 * MIB
_MAX_CELLS = 4096
_MAX_RENEWALS = 1024


class PoolWorker(KvCacheConnectorWorker):
    def __init__(self, connection: Connection, device: Device) -> None:
        super().__init__(connection.context)
        self.capacity_only = connection.config.role == "capacity"
        self.keys, self.client = connection.keys, connection.client
        self._connection, self._background, self._device = connection, connection.background, device
        self._reports: deque[LoadReport] = deque()
        self._let_go: deque[int] = deque()
        self._loader: Loader | None = None
        self._saver: Saver | None = None
        self._layerwise: LayerwiseCopy | None = None
        self._in_step: LoadState | None = None
        """The layer-wise load of the step that is being launched."""
        # Each pair is a count of work begun, kept by the engine's thread, and of work ended, kept by the loop.
        self._saves_begun = 0
        self._renewals_begun = self._renewals_ended = 0

    def register_kv_cache_layout(self, layout: Layout) -> None:
        config, stride, in_place = self._connection.config, layout.spec.page_stride_bytes, self._in_place(layout)
        size = self._device.auto_staging_bytes if config.staging_buffer_bytes == "auto" else config.staging_buffer_bytes
        count = max(2, min(_MAX_CELLS, size // stride))
        self._memory = HostMemory.allocate(count * stride, self._device.pinner)
        self._connection.store.register(self._memory.address, self._memory.size)
        cells = range(self._memory.address, self._memory.address + self._memory.size, stride)
        mover = self._mover = self._device.mover(layout)
        per_call = max(1, min(config.transfer_batch_size, _BYTES_PER_CALL // stride))
        # Half each, so that saves stuck in the store cannot starve loads.
        loading, saving = (
            TransferContext(
                self.client, self.keys, self._background, mover, layout.spec, Staging(own), per_call, in_place
            )
            for own in (cells[: count // 2], cells[count // 2 :])
        )
        self._loader = Loader(
            loading, config.async_load_workers, config.transfer_batch_size, is_patient=config.wait_for_pool
        )
        self._saver = Saver(saving, self._let_go.extend, config.transfer_batch_size, is_patient=config.wait_for_pool)

    def load_by_layer(self, layout: KvCacheLayout, stages: Sequence[int]) -> LayerwiseCopy:
        """From now on, each step must wait for the result before it reads a layer's pages."""
        assert isinstance(self._mover, PieceMover)
        self._layerwise, self._connection.loads_by_layer = LayerwiseCopy(layout, self._mover, stages), True
        return self._layerwise

    def start_load_kv(self, meta: PoolOrders, wait_for_device: Callable[[], object] | None = None) -> None:
        """An engine whose device may still be working on these pages gives a call that blocks until it is done.

        That call is made on another thread. Without it, unfinished KV would be stored with a good checksum.
        """
        if self.context.rank % self.context.num_copies:  # an earlier rank has the same pages, and stores them
            self._let_go.extend(save.save_id for save in meta.saves)
            meta = PoolOrders(meta.prefix_loads)
        ready = wait_for_device and self._background.start(self._call_off_the_loop(wait_for_device))
        loads = [(load, self._start_load(load, ready)) for load in meta.prefix_loads]
        room = _MAX_RENEWALS - (self._renewals_begun - self._renewals_ended)
        renewals = meta.renewals[: room if self.context.rank == 0 else 0]  # one rank renews the pages of all
        self._saves_begun += count_writes(meta.saves)
        self._renewals_begun += len(renewals)
        if meta.saves or meta.blocking_saves or renewals:
            self._background.start(self._save(meta, renewals, ready))
        for load, ended in loads:
            if ended and not load.is_async:
                self._background.wait(ended)

    def wait_for_save(self) -> None:
        """A layer-wise load is checked now. If its verdict is late or bad, the engine throws the step away."""
        state, self._in_step = self._in_step, None
        if state and self._layerwise and self._loader:
            state.is_spoiled = not self._layerwise.end()
            self._background.start(self._load(self._loader, state, None))
            self._background.wait(self._background.start(self._await_verdict(state)))

    def trim_load(self, reservation_id: int, at_least: int, max_tokens: int) -> int | None:
        """One rank's part of `trim_prefix_load`. It also gives up what another rank has, which ends at `at_least`.

        None if the load has ended, and its report says the rest.
        """
        if (state := self._connection.loads.get(reservation_id)) is None:
            return None
        end = state.race.give_up(at_least)
        if max_tokens:
            end = state.race.trim(max_tokens)
        if state.race.num_trimmed_pages:
            self._background.loop.call_soon_threadsafe(state.end_if_done)
        return end

    def get_finished_prefix_loads(self) -> list[LoadReport]:
        return drain(self._reports)

    def get_finished(self) -> list[int]:
        return drain(self._let_go)

    def is_healthy(self) -> bool:
        return self._connection.is_healthy

    def num_pending_saves(self) -> int:
        return self.num_unwritten_pages + self._renewals_begun - self._renewals_ended

    @property
    def num_unwritten_pages(self) -> int:
        return self._saves_begun - self._saver.num_ended if self._saver else 0

    def stats(self) -> dict[str, float]:
        if self._loader is None or self._saver is None:
            return self.client.counters.metrics()
        pending = self.num_pending_saves()  # first: once it is 0, the counters that are read after it are final
        quarantined = (self._loader.num_quarantined + self._saver.num_quarantined) * self.context.spec.page_bytes
        gauges = {"pool_saves_pending": pending, "quarantined_bytes": quarantined}
        return {**self.client.counters.metrics(), **gauges, **self._evictions()}

    def shutdown(self) -> None:
        self._connection.close()

    def _evictions(self) -> dict[str, float]:
        return {EVICTED_PAGES.key(tier, "capacity"): pages for tier, pages in self._connection.evictions().items()}

    def _in_place(self, layout: Layout) -> KvCacheLayout | None:
        if not self._connection.in_place:
            return None
        if not isinstance(layout, KvCacheLayout):
            raise ConfigError("stage_through_host: false needs a cache in which each page is one run of bytes")
        self._connection.store.register(layout.region.address, layout.region.num_pages * layout.region.stride_bytes)
        return layout

    async def _call_off_the_loop(self, call: Callable[[], object]) -> None:
        await self._background.copy(call)

    def _start_load(self, load: PrefixLoad, ready: Future[None] | None) -> Future[None] | None:
        assert self._loader is not None
        located = self._connection.located.pop(load.request_id, None)
        state = self._connection.loads[load.reservation_id] = self._loader.prepare(load, located)
        if not (located and located.by_layer and self._layerwise):
            return self._background.start(self._load(self._loader, state, ready))
        self._layerwise.begin(load.pages, located.addresses)
        self._in_step = state
        return None

    async def _await_verdict(self, state: LoadState) -> None:
        """`_load` waits for the same event and wakes first, so a load that went well is reported by the end of this."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self.client.timeout):
                await state.has_ended.wait()

    async def _load(self, loader: Loader, state: LoadState, ready: Future[None] | None) -> None:
        self._reports.append(await loader.load(state) if await _has_ended_well(ready) else state.report())
        del self._connection.loads[state.load.reservation_id]
        self.context.wake()

    async def _save(self, orders: PoolOrders, renewals: tuple[UsedPrefix, ...], ready: Future[None] | None) -> None:
        assert self._saver is not None
        if await _has_ended_well(ready):
            self._saver.add(orders.saves)
        else:
            self._saver.refuse(orders.saves)
        self._saver.give_way(orders.blocking_saves, orders.pages_wanted)
        for prefix in renewals:
            self._background.start(self._renew_prefix(self._saver, prefix))

    async def _renew_prefix(self, saver: Saver, prefix: UsedPrefix) -> None:
        """Pages are written and read from the head on, which leaves it oldest. Use them again from the other end.

        So heads outlive their tails even in a store that evicts by age and knows nothing of prefixes.
        """
        try:
            await saver.catch_up()
            spec = self.context.spec
            groups = spec.attention_groups  # a snapshot is renewed by the lookup or the hit that uses it
            pages = sorted((block, group) for group in groups for block in spec.needed_blocks(group, prefix.num_tokens))
            keys = self.keys.on_all_ranks(
                ((group, prefix.block_hashes[block]) for block, group in pages), prefix.tenant
            )
            size = ceil_div(len(keys), self._connection.renewal_slices) or 1
            with suppress(StoreError):
                if prefix.snapshot_at and self.keys.size > 1:
                    await wait_for_other_ranks(self.client, self.keys, spec, prefix)
                async with self.client.renewal_turns:
                    is_stored = True
                    for start in reversed(range(0, len(keys), size)):
                        is_stored &= all(await self.client.contains(keys[start : start + size]))
                    if prefix.retention:
                        await keep_prefix(
                            self.client, self.keys, spec, prefix.block_hashes, prefix.retention, prefix.tenant
                        )
                    if prefix.snapshot_at and is_stored:
                        await remove_superseded(self.client, self.keys, spec, prefix)
        finally:
            self._renewals_ended += 1


async def _has_ended_well(work: Future[None] | None) -> bool:
    if work is None:
        return True
    [outcome] = await asyncio.gather(asyncio.wrap_future(work), return_exceptions=True)
    return outcome is None
