"""Passes a server's reply on to the client."""

from collections.abc import Callable

from msgspec import Raw

from kvrelay.router.call import Call
from kvrelay.router.fleet import Fleet
from kvrelay.web.errors import HttpError, error_body
from kvrelay.web.responder import Writer


async def relay(
    fleet: Fleet,
    call: Call,
    writer: Writer,
    *,
    on_first_token: Callable[[], None] = lambda: None,
    amend: Callable[[bytes], object] = Raw,
) -> None:
    """Raises only before the first write. After it, a fault is the stream's last event."""
    is_streaming = False
    try:
        async with fleet.ask(call) as reply:
            on_first_token()
            if is_streaming := reply.rest is not None:
                await writer.start_events()
                await writer.event(amend(reply.first))
                async for event in reply.rest:
                    await writer.event(amend(event))
    except HttpError as error:
        if not is_streaming:
            raise
        await writer.event(error_body(error))
    # Last, so that the request no longer counts as load when the client sends its next.
    await (writer.end_events() if is_streaming else writer.json(amend(reply.first)))
