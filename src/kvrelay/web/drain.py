"""What lies between a signal to stop and the exit: new work is refused, and running replies go on to their ends."""

import asyncio
import logging
import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from kvrelay.web.apis import api_of
from kvrelay.web.errors import StoppingError
from kvrelay.web.response_ids import STORED_ITEMS_ROUTE

log = logging.getLogger(__name__)

STOP_REASON = "the server is shutting down"
CLOSE_S = 5
"""How long clients have to read their last bytes, once a stopping server has no more to say."""
LINGER_S = 2
"""How long the health check reports a dead engine before the process exits."""
_IS_STOPPING = "kvrelay.is_stopping"


class Drain:
    """Counts open work, on the event loop. `end_requests` fails what is left after `timeout_s`, or a second Ctrl-C."""

    def __init__(self, timeout_s: float, end_requests: Callable[[], None]) -> None:
        self._timeout_s = timeout_s
        self._end_requests = end_requests
        self._deadline = math.inf
        self._open = 0
        self._has_logged = False

    @property
    def is_stopping(self) -> bool:
        return self._deadline < math.inf

    def on_signal(self, number: int, frame: object) -> None:
        """Only notes it, since a handler may interrupt any code."""
        if not self.is_stopping:
            self._deadline = time.monotonic() + self._timeout_s
        elif number == signal.SIGINT:
            self._deadline = -math.inf

    @contextmanager
    def admit(self) -> Iterator[None]:
        if self.is_stopping:
            raise StoppingError(STOP_REASON)
        self._open += 1
        try:
            yield
        finally:
            self._open -= 1

    def poll(self) -> bool:
        """Whether it is time to close the port. Call it several times a second."""
        if not self.is_stopping:
            return False
        if not self._has_logged:
            self._has_logged = True
            waiting = f": open requests ({self._open}) have {self._timeout_s:g} s to finish; Ctrl-C ends them now"
            log.info("stopping%s", waiting if self._open else "")
        if self._open and time.monotonic() < self._deadline:
            return False
        self._end_requests()
        return True


def is_stopping(request: Request) -> bool:
    return bool(request.scope.get(_IS_STOPPING))


class Admission:
    """Puts HTTP requests through a `Drain`. Every POST is work, but for two that end some or move it elsewhere."""

    def __init__(self, app: ASGIApp, drain: Drain) -> None:
        self._app, self._drain = app, drain

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST" or scope["path"] in ("/release_handoff", STORED_ITEMS_ROUTE):
            scope[_IS_STOPPING] = self._drain.is_stopping
            await self._app(scope, receive, send)
            return
        try:
            with self._drain.admit():
                await self._app(scope, receive, send)
        except StoppingError as error:
            await _discard_body(receive)
            response = api_of(scope["path"]).error_response(error)
            response.headers["connection"] = "close"  # so that a balancer can give the retry to another server
            await response(scope, receive, send)


async def _discard_body(receive: Receive) -> None:
    """To close a connection with bytes unread would reset it, and the client might never see why."""
    with suppress(TimeoutError):
        async with asyncio.timeout(CLOSE_S):
            while (await receive()).get("more_body"):
                pass
