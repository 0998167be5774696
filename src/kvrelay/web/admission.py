"""Refuses new work over HTTP once a server or a router is stopping."""

import asyncio
from contextlib import suppress

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from kvrelay.web.drain import Drain, StoppingError
from kvrelay.web.errors import error_response
from kvrelay.web.lifetime import CLOSE_S

_IS_STOPPING = "kvrelay.is_stopping"


def is_stopping(request: Request) -> bool:
    return bool(request.scope.get(_IS_STOPPING))


class Admission:
    """Every POST is work, but for the release of a hand-off, which ends some."""

    def __init__(self, app: ASGIApp, drain: Drain) -> None:
        self._app, self._drain = app, drain

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST" or scope["path"] == "/release_handoff":
            await self._app({**scope, _IS_STOPPING: self._drain.is_stopping}, receive, send)
            return
        try:
            with self._drain.admit():
                await self._app(scope, receive, send)
        except StoppingError as error:
            await _discard_body(receive)
            response = error_response(error)
            response.headers["connection"] = "close"  # so that a balancer can give the retry to another server
            await response(scope, receive, send)


async def _discard_body(receive: Receive) -> None:
    """To close a connection with bytes unread would reset it, and the client might never see why."""
    with suppress(TimeoutError):
        async with asyncio.timeout(CLOSE_S):
            while (await receive()).get("more_body"):
                pass
