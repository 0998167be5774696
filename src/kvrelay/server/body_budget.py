"""A bound on the bodies of all open requests together. Each is within its own limit, but there may be thousands."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvrelay.config.sizes import GIB, format_size
from kvrelay.errors import OverloadedError

MAX_OPEN_BODY_BYTES = GIB


class BodyBudget:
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
