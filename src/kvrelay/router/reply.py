"""Reads a server's reply, within limits."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass

import aiohttp
import msgspec

from kvrelay.router.backend import Backend, ServerFault
from kvrelay.router.call import Json
from kvrelay.system.sizes import MIB, format_size
from kvrelay.web.errors import HttpError

MAX_REPLY_BYTES = 256 * MIB
"""Of a whole reply, or of one event of a stream."""


@dataclass(frozen=True, slots=True)
class Reply:
    """A reply that has begun well. Its JSON is kept as the server wrote it."""

    backend: Backend
    first: bytes
    """The whole document, or a stream's first event."""
    rest: AsyncIterator[bytes] | None
    """A stream's other events, less `[DONE]`. It raises `ServerFault` if the stream breaks off."""


async def read_reply(backend: Backend, response: aiohttp.ClientResponse) -> Reply:
    """Raises `ServerFault` if another server should be tried, and `HttpError` for a refusal that any would give."""
    if response.status != 200:
        raise _refusal(response.status, await _whole(backend, response))
    events = _events(backend, response) if response.content_type == "text/event-stream" else None
    first = await (anext(events, b"") if events else _whole(backend, response))
    try:
        fields = msgspec.json.decode(first, type=dict[str, msgspec.Raw])
    except (ValueError, RecursionError):
        raise ServerFault(502, "the server's reply is not a JSON object") from None
    if "error" in fields:  # some servers send the status before they have tried
        raise _refusal(502, first)
    return Reply(backend, first, events)


def parse(document: bytes) -> Json:
    """Empty if it is not a JSON object."""
    try:
        return msgspec.json.decode(document, type=Json)
    except (ValueError, RecursionError):
        return {}


def object_at(document: object, *path: str | int) -> Json:
    """Empty if the path does not lead to an object."""
    for step in path:
        fields = dict(enumerate(document)) if isinstance(document, list) else document
        document = fields.get(step) if isinstance(fields, dict) else None
    return document if isinstance(document, dict) else {}


def _refusal(status: int, body: bytes) -> HttpError:
    document = parse(body)
    error = object_at(document, "error") or document
    message = str(error.get("message") or f"the server answered {status}")
    kind = HttpError if 400 <= status < 500 and status != 429 else ServerFault
    return kind(status if status >= 400 else 502, message, param=error.get("param"), code=error.get("code"))


async def _whole(backend: Backend, response: aiohttp.ClientResponse) -> bytes:
    body = bytearray()
    while piece := await backend.wait_for(response.content.readany()):
        body += piece
        _check_size(body)
    return bytes(body)


async def _events(backend: Backend, response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    unfinished, is_done = bytearray(), False
    # It reads past `[DONE]`, so that the connection can be used again.
    while piece := await backend.wait_for(response.content.readany()):
        unfinished += piece
        _check_size(unfinished)
        if b"\n" not in piece:
            continue
        *lines, unfinished = unfinished.split(b"\n")
        for data in (bytes(line[5:].strip()) for line in lines if line.startswith(b"data:")):
            is_done |= data == b"[DONE]"
            if not is_done:
                yield data
                await asyncio.sleep(0)  # or a backlog would hold up other streams, and hide that its client has left
    if not is_done:
        raise ServerFault(502, "the server's stream broke off")


def _check_size(held: bytearray) -> None:
    if len(held) > MAX_REPLY_BYTES:
        raise HttpError(502, f"the server's reply is larger than {format_size(MAX_REPLY_BYTES)}")
