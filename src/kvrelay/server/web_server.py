"""uvicorn, as servers and the router both run it."""

import asyncio
import logging
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from kvrelay.server import lifetime
from kvrelay.server.signals import handle_stop_signals

log = logging.getLogger(__name__)

KEEP_ALIVE_S = 75
"""Longer than clients and proxies keep an idle connection, so that they never write to one that is closing."""


class WebServer(uvicorn.Server):
    """Runs until a signal comes. It calls `end_requests` when the grace is over, or at a second Ctrl-C."""

    def __init__(self, app: ASGIApp, end_requests: Callable[[], None], *, connections: int, files_each: int) -> None:
        # One more file for each is left over for all other uses.
        affordable = lifetime.raise_file_limit() // (files_each + 1)
        config = uvicorn.Config(
            app,
            http=_Connection,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,
            limit_concurrency=min(connections, affordable),
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_graceful_shutdown=lifetime.CLOSE_S,
        )
        super().__init__(config)
        self._end_requests = end_requests

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn would raise the signal again on its way out, and cut short the last saves and releases.
        handle_stop_signals(self.handle_exit)
        yield

    def handle_exit(self, sig: int, frame: object) -> None:
        # At a second Ctrl-C uvicorn would drop the connections, with a traceback for each.
        if self.should_exit and sig == signal.SIGINT:
            with suppress(RuntimeError):  # the loop has ended, and the requests with it
                asyncio.get_running_loop().call_soon_threadsafe(self._end_requests)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("stopping")
        lifetime.after_grace(self._end_requests)
        await super().shutdown(sockets)


class _Connection(H11Protocol):
    """Closes unless a request's headers are complete within the keep-alive time.

    uvicorn's own timer starts only after a reply, and any byte stops it.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._headers_due = self._start_timer()

    def on_response_complete(self) -> None:
        self._headers_due.cancel()
        self._headers_due = self._start_timer()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._headers_due.cancel()
        super().connection_lost(exc)

    def _start_timer(self) -> asyncio.TimerHandle:
        return self.loop.call_later(self.timeout_keep_alive, self._close_unless_serving)

    def _close_unless_serving(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()
