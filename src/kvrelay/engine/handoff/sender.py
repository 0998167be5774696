"""The context server's side: holds pages until they are released or their time is up, and stages them when asked.

Pages go through host memory, so the transfer engine, which asks for no credentials, is never shown the cache.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from kvrelay.connector import PageRef
from kvrelay.engine.handoff.orders import Hold
from kvrelay.engine.handoff.transport import HandoffContext
from kvrelay.pool.keys import KeySpace, checksum_seed
from kvrelay.pool.memory import Staging
from kvrelay.pool.shards import rebind, seed_from

_MAX_RELEASED = 4096
_LATE_HOLD_SECONDS = 1.0
"""A ticket leaves with rank 0's reply, and can be back before another rank has heard of its hold."""


@dataclass(slots=True)
class _Held:
    pages: dict[str, PageRef]
    is_released: asyncio.Event = field(default_factory=asyncio.Event)
    copies: list[asyncio.Future[None]] = field(default_factory=list)


class Sender:
    def __init__(
        self, context: HandoffContext, buffers: Staging, pool_keys: KeySpace, let_go: Callable[[int], None]
    ) -> None:
        self._context, self._buffers, self._pool_keys, self._let_go = context, buffers, pool_keys, let_go
        self._held: dict[bytes, _Held] = {}
        self._released: dict[bytes, None] = {}

    async def hold(self, hold: Hold) -> None:
        context, claim_id = self._context, self._context.signer.claim(hold.ticket).id
        held = self._held[claim_id] = _Held({context.keys.whole(ref.group, ref.block_hash): ref for ref in hold.pages})
        try:
            if claim_id not in self._released:
                await asyncio.wait_for(held.is_released.wait(), context.timeout)
        except TimeoutError:
            context.counters.add("handoffs_expired", context.keys.rank == 0)
        self.release(claim_id)
        del self._held[claim_id]
        await asyncio.gather(*held.copies, return_exceptions=True)
        self._let_go(hold.id)

    def release(self, claim_id: bytes) -> None:
        self._released[claim_id] = None
        if len(self._released) > _MAX_RELEASED:
            del self._released[next(iter(self._released))]
        if held := self._held.get(claim_id):
            held.is_released.set()

    @asynccontextmanager
    async def stage(self, claim_id: bytes, keys: Sequence[str]) -> AsyncIterator[list[int]]:
        await self._wait_for_hold(claim_id)
        context, [buffer] = self._context, await self._buffers.take(1)
        held = self._held.get(claim_id)
        try:
            yield await self._copy_out(held, keys, buffer)
        finally:
            count = min(len(keys), context.pages_per_batch)
            context.background.start(context.recycle(self._buffers, buffer, count, list(held.copies) if held else ()))

    async def _wait_for_hold(self, claim_id: bytes) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_LATE_HOLD_SECONDS):
                while claim_id not in self._held and claim_id not in self._released:
                    await asyncio.sleep(0.002)

    async def _copy_out(self, held: _Held | None, keys: Sequence[str], buffer: int) -> list[int]:
        context = self._context
        if held is None or len(keys) > context.pages_per_batch or not all(key in held.pages for key in keys):
            return []
        refs, cells = [held.pages[key] for key in keys], context.cells(buffer, len(keys))
        # The checksums are written into the pages, which the pool may be saving at this moment. So they are its own.
        seeds = [checksum_seed(self._pool_keys.key(ref.group, ref.block_hash)) for ref in refs]
        copy = context.background.copy(lambda: context.mover.save(refs, seeds, cells))
        held.copies[:] = [*(other for other in held.copies if not other.done()), copy]
        await asyncio.shield(copy)
        for key, cell, seed in zip(keys, cells, seeds, strict=True):
            rebind(
                cell + context.spec.kv_bytes, context.spec.num_kv_heads, seed, seed_from(key, context.keys.heads.start)
            )
        context.counters.add("handoff_pages_sent", len(keys))
        return cells
