"""Reads a server's reply, within limits."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass

import aiohttp
import msgspec

from kvrelay.router.backend import Backend, ServerFault
from kvrelay.router.body import Json
from kvrelay.system.sizes import MIB
from kvrelay.web.apis import Api
from kvrelay.web.errors import HttpError
from kvrelay.web.event_stream import Event, EventReader, check_reply_size

MAX_REPLY_BYTES = 256 * MIB
"""Of a whole reply, or of one event of a stream."""


@dataclass(frozen=True, slots=True)
class Reply:
    """A reply that has begun well. Its JSON is kept as the server wrote it."""

    backend: Backend
    first: Event
    """The whole document, or a stream's first event."""
    rest: AsyncIterator[Event] | None
    """A stream's other events, less `[DONE]`. It raises `ServerFault` if the stream breaks off."""


async def read_reply(backend: Backend, response: aiohttp.ClientResponse, api: Api) -> Reply:
    """Raises `ServerFault` if another server should be tried, and `HttpError` for a refusal that any would give."""
    if response.status != 200:
        raise _refusal(response.status, await _whole(backend, response))
    events = _events(backend, response, api) if response.content_type == "text/event-stream" else None
    first = await anext(events, Event(b"")) if events else Event(await _whole(backend, response))
    try:
        fields = msgspec.json.decode(first.data, type=dict[str, msgspec.Raw])
    except (ValueError, RecursionError):
        raise ServerFault(502, "the server's reply is not a JSON object") from None
    # Some servers send the status before they have tried. A response that went well has an `error` of null.
    if first.name == "error" or bytes(fields.get("error", b"null")) != b"null":
        raise _refusal(502, first.data)
    return Reply(backend, first, events)


async def read_text(backend: Backend, response: aiohttp.ClientResponse) -> str:
    """For a route that does not answer in JSON. It raises as `read_reply` does."""
    body = await _whole(backend, response)
    if response.status != 200:
        raise _refusal(response.status, body)
    return body.decode(errors="replace")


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
    while not response.content.at_eof():
        body += await backend.wait_for(response.content.readany())
        check_reply_size(body, MAX_REPLY_BYTES)
    return bytes(body)


async def _events(backend: Backend, response: aiohttp.ClientResponse, api: Api) -> AsyncIterator[Event]:
    reader = EventReader(MAX_REPLY_BYTES, api.last_events)
    # It reads past the last event, so that the connection can be used again.
    while piece := await backend.wait_for(response.content.readany()):
        for event in reader.feed_named(piece):
            yield event
            await asyncio.sleep(0)  # or a backlog would hold up other streams, and hide that its client has left
    if not reader.is_done:
        raise ServerFault(502, "the server's stream broke off")
