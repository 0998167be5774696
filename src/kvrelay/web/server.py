"""uvicorn, as servers and the router both run it."""

import asyncio
import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from kvrelay.system.signals import handle_stop_signals
from kvrelay.web.access import Access
from kvrelay.web.chunks import SCOPE_KEY, Chunks
from kvrelay.web.drain import CLOSE_S, Admission, Drain
from kvrelay.web.exchange import Report, log_exchange
from kvrelay.web.listener import raise_file_limit

KEEP_ALIVE_S = 75
"""Longer than clients and proxies keep an idle connection, so that they never write to one that is closing."""
_OBJECTS_PER_COLLECTION = 20_000
"""More than a step's tokens make. At the default of 700 they would live to be old, and bring on full collections."""


class WebServer(uvicorn.Server):
    """Runs until a signal has come and `drain` is over. Its port stays open meanwhile, to say that it is stopping."""

    def __init__(
        self, app: ASGIApp, drain: Drain, *, connections: int, files_each: int, reports: Sequence[Report] = ()
    ) -> None:
        """Each request is logged when it ends, and given to `reports`."""
        # One more file for each is left over for all other uses.
        affordable = raise_file_limit() // (files_each + 1)
        config = uvicorn.Config(
            Access(Admission(app, drain), [log_exchange, *reports]),
            http=_Connection,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,
            limit_concurrency=min(connections, affordable),
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_graceful_shutdown=CLOSE_S,
        )
        super().__init__(config)
        self._drain = drain
        gc.set_threshold(_OBJECTS_PER_COLLECTION)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn would raise the signal again on its way out, and cut short the last saves and releases.
        handle_stop_signals(self._drain.on_signal)
        yield

    async def on_tick(self, counter: int) -> bool:
        return self._drain.poll() or await super().on_tick(counter)


class _Connection(H11Protocol):
    """Closes unless a request's headers are complete within the keep-alive time.

    uvicorn's own timer starts only after a reply, and any byte stops it.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._headers_due = self._start_timer()
        self.app = partial(self._with_chunks, self.app)

    def on_response_complete(self) -> None:
        self._headers_due.cancel()
        self._headers_due = self._start_timer()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._headers_due.cancel()
        super().connection_lost(exc)

    async def _with_chunks(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["http_version"] == "1.1":
            scope[SCOPE_KEY] = Chunks(self.cycle)
        await app(scope, receive, send)

    def _start_timer(self) -> asyncio.TimerHandle:
        return self.loop.call_later(self.timeout_keep_alive, self._close_unless_serving)

    def _close_unless_serving(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()
