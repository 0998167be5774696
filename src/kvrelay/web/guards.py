"""What stands before the routes of servers and of the router: the key, the bodies' budget, and errors as JSON."""

import hmac
import os
import traceback

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvrelay.errors import KvRelayError, OverloadedError
from kvrelay.system.sizes import GIB, format_size
from kvrelay.web.apis import api_of
from kvrelay.web.errors import HttpError

MAX_OPEN_BODY_BYTES = GIB
OPEN_ROUTES = ("/health", "/metrics")
WRONG_KEY = "the API key is missing or wrong"

_OPENAI_ROUTES = ("/chat/completions", "/completions", "/models", "/responses")
_ANTHROPIC_ROUTES = ("/messages", "/messages/count_tokens")


def add_guards(app: FastAPI, api_key: str | None) -> None:
    for kind in (KvRelayError, HTTPException, Exception):
        app.add_exception_handler(kind, _handle_error)
    app.add_exception_handler(404, _handle_unknown_route)
    app.add_middleware(BodyBudget)
    if api_key:
        app.add_middleware(RequireApiKey, api_key=api_key)


def bears_key(authorization: bytes, api_key: str) -> bool:
    """Whether the value of an `authorization` header is `Bearer KEY`."""
    scheme, _, key = authorization.partition(b" ")
    return scheme.lower() == b"bearer" and hmac.compare_digest(key.strip(), os.fsencode(api_key))


class RequireApiKey:
    """Guards every route but those for probes and scrapers, which should not hold a key that can run the model."""

    def __init__(self, app: ASGIApp, api_key: str) -> None:
        self._app, self._api_key = app, api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in OPEN_ROUTES or self._has_key(dict(scope["headers"])):
            await self._app(scope, receive, send)
            return
        response = api_of(scope["path"]).error_response(HttpError(401, WRONG_KEY, code="invalid_api_key"))
        response.headers["www-authenticate"] = "Bearer"
        await response(scope, receive, send)

    def _has_key(self, headers: dict[bytes, bytes]) -> bool:
        """Anthropic's clients send it as `x-api-key`."""
        offered = headers.get(b"authorization", b""), b"Bearer " + headers.get(b"x-api-key", b"")
        return any(bears_key(each, self._api_key) for each in offered)


class BodyBudget:
    """Bounds the bytes of all open requests' bodies together."""

    def __init__(self, app: ASGIApp, max_bytes: int = MAX_OPEN_BODY_BYTES) -> None:
        self._app = app
        self._max_bytes = max_bytes
        self._open_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        own_bytes = 0

        async def counted_receive() -> Message:
            nonlocal own_bytes
            message = await receive()
            size = len(message.get("body", b""))
            if self._open_bytes + size > self._max_bytes:
                raise OverloadedError(f"open requests already hold {format_size(self._max_bytes)}; try again later")
            own_bytes += size
            self._open_bytes += size
            return message

        try:
            await self._app(scope, counted_receive, send)
        finally:
            self._open_bytes -= own_bytes


async def _handle_unknown_route(request: Request, error: Exception) -> Response:
    """Most often the client's base URL lacks its `/v1`, or has it twice."""
    path = request.scope["path"]
    return api_of(path).error_response(HttpError(404, f"there is no route {path[:200]}{_advice(path)}"))


def _advice(path: str) -> str:
    for routes, rule in ((_OPENAI_ROUTES, "ends in /v1"), (_ANTHROPIC_ROUTES, "for this API has no /v1")):
        if meant := next((route for route in routes if path.endswith(route)), None):
            return f"; did you mean /v1{meant}? A client's base URL {rule}"
    return ""


async def _handle_error(request: Request, error: Exception) -> Response:
    # A refused body may be 100 MB parsed, and is in a cycle with its error's frames that no collection may soon reach.
    cause: BaseException | None = error
    while cause:
        traceback.clear_frames(cause.__traceback__)
        cause = cause.__context__
    return api_of(request.scope["path"]).error_response(error)
