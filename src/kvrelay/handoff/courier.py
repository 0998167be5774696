"""One rank's worker for hand-offs. Every server can both send and receive."""

import asyncio
from collections import deque

from kvrelay.config.sizes import MIB
from kvrelay.connector import ConnectorContext, KvCacheConnectorWorker, KvCacheLayout, LoadReport
from kvrelay.connector.handoff import HandoffOrders, Take
from kvrelay.handoff.dock import Dock
from kvrelay.handoff.receiver import Receiver
from kvrelay.handoff.sender import Sender
from kvrelay.handoff.tickets import Signer
from kvrelay.handoff.wire import Wire
from kvrelay.pool.background import Background, drain
from kvrelay.pool.connector import Device
from kvrelay.pool.figures import Figures
from kvrelay.pool.keys import KeySpace
from kvrelay.pool.memory import HostMemory
from kvrelay.pool.staging import Staging

_BAYS = 4
"""For each direction."""
_BAY_BYTES = 32 * MIB
_MAX_PAGES_PER_BATCH = 64
_PARTING_SECONDS = 1.0


class Courier(KvCacheConnectorWorker):
    def __init__(
        self,
        context: ConnectorContext,
        timeout: float,
        signer: Signer,
        wire: Wire,
        device: Device,
        background: Background,
        pool_keys: KeySpace | None,
    ) -> None:
        super().__init__(context)
        self._timeout, self._signer, self._wire, self._device = timeout, signer, wire, device
        self._background, self._figures = background, Figures(background.loop.time, prefix="")
        self._keys = KeySpace(context, None, None)
        self._pool_keys = pool_keys or self._keys
        self._reports: deque[LoadReport] = deque()
        self._let_go: deque[int] = deque()
        self._releases: set[asyncio.Task[None]] = set()

    def register_kv_cache_layout(self, layout: KvCacheLayout) -> None:
        """Sets `endpoint`, where this rank is asked for pages."""
        spec = layout.spec
        count = max(1, min(_MAX_PAGES_PER_BATCH, _BAY_BYTES // (self._keys.total_heads * spec.head_bytes)))
        self._bay_bytes = count * spec.page_stride_bytes
        memory = self._memory = HostMemory.allocate(2 * _BAYS * self._bay_bytes, self._device.pinner)
        self._wire.register(memory.address, memory.size)
        bays = range(memory.address, memory.address + memory.size, self._bay_bytes)
        parts = (self._signer, self._wire, self._background, self._device.mover(layout), self._figures)
        dock = Dock(spec, self._keys, *parts, self._timeout, count)
        self._sender = Sender(dock, Staging(bays[:_BAYS]), self._pool_keys, self._let_go.append)
        self._receiving_bays = Staging(bays[_BAYS:])
        self._receiver = Receiver(dock, self._receiving_bays)
        self.endpoint = self._background.wait(self._background.start(self._wire.listen(self._sender)))

    def start_load_kv(self, meta: HandoffOrders) -> None:
        for hold in meta.holds:
            self._background.start(self._sender.hold(hold))
        for take in meta.takes:
            self._background.start(self._take(take))
        for ticket in meta.releases if self.context.rank == 0 else ():  # one rank speaks for all
            self._background.start(self._release(ticket))

    def get_finished_prefix_loads(self) -> list[LoadReport]:
        return drain(self._reports)

    def get_finished(self) -> list[int]:
        return drain(self._let_go)

    def stats(self) -> dict[str, float]:
        return self._figures.metrics() | {"quarantined_bytes": self._receiving_bays.num_set_aside * self._bay_bytes}

    def shutdown(self) -> None:
        self._background.wait(self._background.start(self._part()))
        self._background.stop()

    async def _take(self, take: Take) -> None:
        self._reports.append(await self._receiver.take(take))

    async def _release(self, ticket: str) -> None:
        task = asyncio.create_task(self._receiver.release(ticket))
        self._releases.add(task)
        task.add_done_callback(self._releases.discard)
        await task

    async def _part(self) -> None:
        if self._releases:
            await asyncio.wait(self._releases, timeout=_PARTING_SECONDS)
