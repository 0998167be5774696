"""Ends calls by their request id."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from grpc import StatusCode

from kvrelay.server.grpc.calls import StatusError


class AbortedError(StatusError):
    def __init__(self) -> None:
        super().__init__(StatusCode.CANCELLED, "the request was aborted")


class OpenCall:
    """An abort is a deadline brought forward, so it reaches any wait within `abortable`."""

    def __init__(self) -> None:
        self.on_abort: Callable[[], None] = lambda: None
        """For what cannot wait until the call is next within `abortable`."""
        self._is_aborted = False
        self._deadline: asyncio.Timeout | None = None

    @asynccontextmanager
    async def abortable(self) -> AsyncIterator[None]:
        if self._is_aborted:
            raise AbortedError
        try:
            async with asyncio.timeout(None) as self._deadline:
                yield
        except TimeoutError:
            raise AbortedError from None
        finally:
            self._deadline = None

    def abort(self) -> None:
        if not self._is_aborted:
            self._is_aborted = True
            self.on_abort()
            if self._deadline:
                self._deadline.reschedule(0)


class Aborts:
    def __init__(self) -> None:
        self._calls: dict[str, set[OpenCall]] = {}
        """Clients choose the ids, and may repeat them."""

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._calls

    @contextmanager
    def watch(self, request_id: str) -> Iterator[OpenCall]:
        call = OpenCall()
        self._calls.setdefault(request_id, set()).add(call)
        try:
            yield call
        finally:
            self._calls[request_id].remove(call)
            if not self._calls[request_id]:
                del self._calls[request_id]

    def abort(self, request_id: str) -> bool:
        """Whether any call has this id. Calls that came with none cannot be named."""
        calls = self._calls.get(request_id, set()) if request_id else set()
        for call in calls:
            call.abort()
        return bool(calls)

    def abort_all(self) -> int:
        """Gives the number of ids."""
        return sum(map(self.abort, self._calls))
