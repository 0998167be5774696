"""What the sender and the receiver share."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass

from kvrelay.connector import CacheSpec
from kvrelay.handoff.tickets import Signer
from kvrelay.handoff.wire import Wire
from kvrelay.pool.background import Background
from kvrelay.pool.figures import Figures
from kvrelay.pool.keys import KeySpace
from kvrelay.pool.memory import PageMover
from kvrelay.pool.staging import Staging


@dataclass(frozen=True, slots=True)
class Dock:
    spec: CacheSpec
    keys: KeySpace
    """With no namespace, since a hand-off needs no pool. A page is asked for by its `whole` key."""
    signer: Signer
    wire: Wire
    background: Background
    mover: PageMover
    figures: Figures
    timeout: float
    pages_per_batch: int
    """The same on both sides, whatever their sizes. A bay of staging memory holds one batch."""

    def cells(self, bay: int, count: int) -> list[int]:
        return [bay + index * self.spec.page_stride_bytes for index in range(count)]

    async def recycle(self, bays: Staging, bay: int, count: int, copies: Iterable[asyncio.Future[None]] = ()) -> None:
        """The transfer engine shows this memory to its peers, so pages stay in it no longer than their hand-off."""
        await asyncio.gather(*copies, return_exceptions=True)
        await self.background.copy(lambda: self.mover.wipe(self.cells(bay, count)))
        bays.give_back([bay])
