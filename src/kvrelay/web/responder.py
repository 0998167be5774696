"""Writes a response for as long as the client is there to read it."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvrelay.web.apis import COMPLETIONS, Api
from kvrelay.web.chunks import SCOPE_KEY, Chunks

WRITE_TIMEOUT_S = 60
"""How long a client may read nothing, once its connection is full."""
_LINE_BREAKS = [(character.encode(), b"\\u%04x" % ord(character)) for character in "\x85\u2028\u2029"]


class Writer:
    """Sends either one JSON document or a stream of server-sent events, with status 200."""

    def __init__(self, send: Send, chunks: Chunks | None = None) -> None:
        self._send, self._chunks = send, chunks
        self._writing_since: float | None = None

    @property
    def seconds_left(self) -> float:
        """Until a write could have timed out. The `Responder` watches this, since a timer for each write is costly."""
        waited = 0 if self._writing_since is None else time.monotonic() - self._writing_since
        return WRITE_TIMEOUT_S - waited

    async def json(self, document: object) -> None:
        body = msgspec.json.encode(document)
        await self._start({b"content-type": b"application/json", b"content-length": b"%d" % len(body)})
        await self._write(body, is_last=True)

    async def start_events(self) -> None:
        await self._start({b"content-type": b"text/event-stream; charset=utf-8", b"cache-control": b"no-cache"})

    async def event(self, document: object, name: str | None = None) -> None:
        head = b"event: %b\n" % name.encode() if name else b""
        event = b"%bdata: %b\n\n" % (head, _on_one_line(msgspec.json.encode(document)))
        if not (self._chunks and self._chunks.add(event)):
            await self._write(event)

    async def end_events(self, api: Api = COMPLETIONS) -> None:
        await self._write(b"" if api.last_events else b"data: [DONE]\n\n", is_last=True)

    async def _start(self, headers: dict[bytes, bytes]) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": list(headers.items())})

    async def _write(self, body: bytes, *, is_last: bool = False) -> None:
        if self._chunks:
            self._chunks.flush()
        self._writing_since = time.monotonic()
        await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})
        self._writing_since = None


class Responder(Response):
    """Runs `respond`, and cancels it when the client leaves or stops reading.

    What it raises before its first write becomes an error response, as if the route had raised it.
    """

    def __init__(self, respond: Callable[[Writer], Coroutine[Any, Any, None]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer = Writer(send, scope.get(SCOPE_KEY))
        responding = asyncio.create_task(self._respond(writer))
        watching = asyncio.create_task(_wait_for_disconnect(receive))
        try:
            while not (responding.done() or watching.done()) and (seconds := writer.seconds_left) > 0:
                await asyncio.wait([responding, watching], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            responding.cancel()
            watching.cancel()
        if responding.done() and not isinstance(responding.exception(), TimeoutError | ConnectionError):
            responding.result()


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _on_one_line(json: bytes) -> bytes:
    """JSON allows these line breaks unescaped, but clients that use `str.splitlines` would cut an event at them."""
    for character, escaped in () if json.isascii() else _LINE_BREAKS:
        json = json.replace(character, escaped)
    return json
