"""One rank's worker for hand-offs. Every server can both send and receive."""

import asyncio
from collections import deque

from kvrelay.connector import ConnectorContext, KvCacheLayout, LoadReport
from kvrelay.core.tickets import Signer
from kvrelay.engine.handoff.orders import HandoffOrders, Take, TakesHandoffs
from kvrelay.engine.handoff.receiver import Receiver
from kvrelay.engine.handoff.sender import Sender
from kvrelay.engine.handoff.transport import HandoffContext, Transport
from kvrelay.pool.background import Background, drain
from kvrelay.pool.counters import Counters
from kvrelay.pool.keys import KeySpace
from kvrelay.pool.memory import Device, HostMemory, Staging
from kvrelay.system.sizes import MIB

_BUFFERS = 4
"""For each direction."""
_BUFFER_BYTES = 32 * MIB
_MAX_PAGES_PER_BATCH = 64
_PARTING_SECONDS = 1.0


class HandoffWorker(TakesHandoffs):
    def __init__(
        self,
        context: ConnectorContext,
        timeout: float,
        signer: Signer,
        transport: Transport,
        device: Device,
        background: Background,
        pool_keys: KeySpace | None,
    ) -> None:
        super().__init__(context)
        self._timeout, self._signer, self._transport, self._device = timeout, signer, transport, device
        self._background, self._counters = background, Counters(background.loop.time, prefix="")
        self._keys = KeySpace(context, None, None)
        self._pool_keys = pool_keys or self._keys
        self._reports: deque[LoadReport] = deque()
        self._let_go: deque[int] = deque()
        self._releases: set[asyncio.Task[None]] = set()

    def register_kv_cache_layout(self, layout: KvCacheLayout) -> None:
        """Sets `endpoint`, where this rank is asked for pages."""
        spec = layout.spec
        count = max(1, min(_MAX_PAGES_PER_BATCH, _BUFFER_BYTES // (self._keys.total_heads * spec.head_bytes)))
        self._buffer_bytes = count * spec.page_stride_bytes
        memory = self._memory = HostMemory.allocate(2 * _BUFFERS * self._buffer_bytes, self._device.pinner)
        self._transport.register(memory.address, memory.size)
        buffers = range(memory.address, memory.address + memory.size, self._buffer_bytes)
        parts = (self._signer, self._transport, self._background, self._device.mover(layout), self._counters)
        context = HandoffContext(spec, self._keys, *parts, self._timeout, count)
        self._sender = Sender(context, Staging(buffers[:_BUFFERS]), self._pool_keys, self._let_go.append)
        self._receiving_buffers = Staging(buffers[_BUFFERS:])
        self._receiver = Receiver(context, self._receiving_buffers)
        self.endpoint = self._background.wait(self._background.start(self._transport.listen(self._sender)))

    def start_handoffs(self, orders: HandoffOrders) -> None:
        for hold in orders.holds:
            self._background.start(self._sender.hold(hold))
        for take in orders.takes:
            self._background.start(self._take(take))
        for ticket in orders.releases if self.context.rank == 0 else ():  # one rank speaks for all
            self._background.start(self._release(ticket))

    def get_finished_prefix_loads(self) -> list[LoadReport]:
        return drain(self._reports)

    def get_finished(self) -> list[int]:
        return drain(self._let_go)

    def stats(self) -> dict[str, float]:
        return self._counters.metrics() | {
            "quarantined_bytes": self._receiving_buffers.num_set_aside * self._buffer_bytes
        }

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
