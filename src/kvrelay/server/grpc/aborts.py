"""Lets one call end others, by their request id."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from kvrelay.errors import KvRelayError


class AbortedError(KvRelayError):
    pass


class Aborts:
    """An abort is a deadline brought forward, so it reaches a call wherever that is waiting."""

    def __init__(self) -> None:
        self._deadlines: dict[str, set[asyncio.Timeout]] = {}
        """Clients choose the ids, and may repeat them."""

    @asynccontextmanager
    async def watch(self, request_id: str) -> AsyncIterator[None]:
        deadline = asyncio.timeout(None)
        self._deadlines.setdefault(request_id, set()).add(deadline)
        try:
            async with deadline:
                yield
        except TimeoutError:
            raise AbortedError("the request was aborted") from None
        finally:
            self._deadlines[request_id].remove(deadline)
            if not self._deadlines[request_id]:
                del self._deadlines[request_id]

    def abort(self, request_id: str) -> bool:
        """Whether any call has this id. Calls that came with none cannot be named."""
        deadlines = self._deadlines.get(request_id, set()) if request_id else set()
        for deadline in deadlines:
            if not deadline.expired():
                deadline.reschedule(0)
        return bool(deadlines)
