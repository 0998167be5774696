"""The API key."""

import hmac
import os

from starlette.types import ASGIApp, Receive, Scope, Send

from kvrelay.server.errors import HttpError, error_response


class RequireApiKey:
    """Guards every route but `/health`, which load balancers probe without credentials."""

    def __init__(self, app: ASGIApp, api_key: str) -> None:
        self._app = app
        self._key = os.fsencode(api_key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == "/health" or self._has_key(scope):
            await self._app(scope, receive, send)
            return
        response = error_response(HttpError(401, "the API key is missing or wrong", code="invalid_api_key"))
        response.headers["www-authenticate"] = "Bearer"
        await response(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(key.strip(), self._key)
