"""What the two sides of a hand-off share, and what passes between them, apart from how it travels."""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from kvrelay.connector import CacheSpec
from kvrelay.core.tickets import Endpoint, Signer
from kvrelay.pool.background import Background
from kvrelay.pool.counters import Counters
from kvrelay.pool.keys import KeySpace
from kvrelay.pool.memory import PageMover, Staging


class TransportError(Exception):
    """The other server did not answer, or not as one of ours."""


class Staged(NamedTuple):
    peer: str
    addresses: list[int]
    """Of the pages asked for, in the peer's memory. Empty unless it has them all."""


class Copy(NamedTuple):
    remote: int
    local: int
    size: int


class Holder(Protocol):
    """The context server's side."""

    def stage(self, claim_id: bytes, keys: Sequence[str]) -> AbstractAsyncContextManager[list[int]]: ...

    def release(self, claim_id: bytes) -> None: ...


class Transport(Protocol):
    async def listen(self, holder: Holder) -> Endpoint: ...

    def stage(self, sender: Endpoint, claim_id: bytes, keys: Sequence[str]) -> AbstractAsyncContextManager[Staged]:
        """The addresses hold for as long as the context lasts."""
        ...

    async def release(self, sender: Endpoint, claim_id: bytes) -> None: ...

    def register(self, address: int, size: int) -> None:
        """Announce memory that is read from, or into."""

    def read(self, peer: str, copies: Sequence[Copy]) -> bool:
        """Blocks, and cannot be interrupted. After a failure the memory may yet be written to."""
        ...


@dataclass(frozen=True, slots=True)
class HandoffContext:
    spec: CacheSpec
    keys: KeySpace
    """With no namespace, since a hand-off needs no pool. A page is asked for by its `whole` key."""
    signer: Signer
    transport: Transport
    background: Background
    mover: PageMover
    counters: Counters
    timeout: float
    pages_per_batch: int
    """The same on both sides, whatever their sizes. A buffer of staging memory holds one batch."""

    def cells(self, buffer: int, count: int) -> list[int]:
        return [buffer + index * self.spec.page_stride_bytes for index in range(count)]

    async def recycle(
        self, buffers: Staging, buffer: int, count: int, copies: Iterable[asyncio.Future[None]] = ()
    ) -> None:
        """The transfer engine shows this memory to its peers, so pages stay in it no longer than their hand-off."""
        await asyncio.gather(*copies, return_exceptions=True)
        await self.background.copy(lambda: self.mover.wipe(self.cells(buffer, count)))
        buffers.give_back([buffer])
