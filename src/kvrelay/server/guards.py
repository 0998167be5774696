"""What stands before the routes of servers and of the router: the key, the bodies' budget, and errors as JSON."""

import traceback

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from kvrelay.errors import KvRelayError
from kvrelay.server.auth import RequireApiKey
from kvrelay.server.body_budget import BodyBudget
from kvrelay.server.errors import HttpError, error_response

_OPENAI_ROUTES = ("/chat/completions", "/completions", "/models")


def add_guards(app: FastAPI, api_key: str | None) -> None:
    for kind in (KvRelayError, HTTPException, Exception):
        app.add_exception_handler(kind, _handle_error)
    app.add_exception_handler(404, _handle_unknown_route)
    app.add_middleware(BodyBudget)
    if api_key:
        app.add_middleware(RequireApiKey, api_key=api_key)


async def _handle_unknown_route(request: Request, error: Exception) -> Response:
    """Most often the client's base URL lacks its `/v1`, or has it twice."""
    path = request.scope["path"]
    meant = next((route for route in _OPENAI_ROUTES if path.endswith(route)), None)
    advice = f"; did you mean /v1{meant}? A client's base URL ends in /v1" if meant else ""
    return error_response(HttpError(404, f"there is no route {path[:200]}{advice}"))


async def _handle_error(request: Request, error: Exception) -> Response:
    # A refused body may be 100 MB parsed, and is in a cycle with its error's frames that no collection may soon reach.
    cause: BaseException | None = error
    while cause:
        traceback.clear_frames(cause.__traceback__)
        cause = cause.__context__
    return error_response(error)
