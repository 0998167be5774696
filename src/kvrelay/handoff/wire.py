"""What passes between two servers in a hand-off, apart from how it travels."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol

from kvrelay.handoff.tickets import Endpoint


class WireError(Exception):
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


class Wire(Protocol):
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
