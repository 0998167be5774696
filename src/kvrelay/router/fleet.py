"""Sends a call to one of several servers that can stand in for each other, and relays its reply."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

from msgspec import Raw

from kvrelay.router.backend import Backend, ServerFault, no_server
from kvrelay.router.body import Json
from kvrelay.router.call import Call
from kvrelay.router.placement import Policy
from kvrelay.router.reply import Reply, parse, read_reply
from kvrelay.web.apis import Api
from kvrelay.web.errors import HttpError
from kvrelay.web.event_stream import Event
from kvrelay.web.responder import Writer

MAX_ATTEMPTS = 3
"""So that a request which brings a server down cannot take them all."""


class Fleet:
    def __init__(self, policy: Policy[Backend]) -> None:
        self.backends: Sequence[Backend] = ()
        self._policy = policy

    def set_backends(self, backends: Sequence[Backend]) -> None:
        for gone in set(self.backends) - set(backends):
            self._policy.forget(gone)
        self.backends = backends

    async def relay(
        self,
        call: Call,
        writer: Writer,
        *,
        on_first_token: Callable[[], None] = lambda: None,
        amend: Callable[[bytes], object] = Raw,
    ) -> None:
        """Raises only before the first write. After it, a fault ends the stream as its API has it."""
        stream = None
        try:
            async with self.ask(call) as reply:
                on_first_token()
                if reply.rest is not None:
                    await writer.start_events()
                    stream = _Stream(call.api, writer, amend)
                    await stream.add(reply.first)
                    async for event in reply.rest:
                        await stream.add(event)
        except HttpError as error:
            if stream is None:
                raise
            stream.fail(error, parse(reply.first.data))
        # Last, so that the request no longer counts as load when the client sends its next.
        await (stream.end() if stream else writer.json(amend(reply.first.data)))

    def suggest(self, conversation: str, backend: Backend) -> None:
        self._policy.suggest(conversation, backend)

    @asynccontextmanager
    async def ask(self, call: Call) -> AsyncIterator[Reply]:
        """The reply of the first server that begins one. Leaving the block early cancels the request there."""
        async with AsyncExitStack() as stack:
            yield await self._first_reply(call, stack)

    async def _first_reply(self, call: Call, stack: AsyncExitStack) -> Reply:
        tried: list[Backend] = []
        fault: HttpError = no_server()
        while len(tried) < MAX_ATTEMPTS and (candidates := self._candidates(tried)):
            placement = self._policy.place(candidates, call)
            tried.append(backend := placement.server)
            was_up, reply = backend.is_up, None
            try:
                reply = await stack.enter_async_context(exchange(backend, call))
                asyncio.get_running_loop().call_soon(placement.settle, True)  # once the first token is passed on
                return reply
            except ServerFault as error:
                fault = error if was_up else fault
            except HttpError as error:
                if not (call.adapter_version and error.status == 404):
                    raise
                fault = error  # a server that has started since the adapter was loaded lacks it
            finally:
                if reply is None:
                    placement.settle(False)
        raise fault

    def _candidates(self, tried: list[Backend]) -> list[Backend]:
        """Those that are down are a last resort, since one may have come back since its last check."""
        untried = [each for each in self.backends if each not in tried and not each.is_silent]
        return [each for each in untried if each.is_up] or untried


class _Stream:
    """Passes events on at once, but for those that end the stream."""

    def __init__(self, api: Api, writer: Writer, amend: Callable[[bytes], object]) -> None:
        self._api, self._writer, self._amend = api, writer, amend
        self._count = 0
        self._ending: list[tuple[object, str | None]] = []

    async def add(self, event: Event) -> None:
        if event.name in self._api.last_events:
            self._ending = [(self._amend(event.data), event.name)]
        else:
            self._count += 1
            await self._writer.event(self._amend(event.data), event.name)

    def fail(self, error: HttpError, first: Json) -> None:
        """A fault after the last event has cost the client nothing."""
        events = self._api.failure_events(error, first, self._count)
        self._ending = self._ending or [(event, event.get("type")) for event in events]

    async def end(self) -> None:
        for document, name in self._ending:
            await self._writer.event(document, name)
        await self._writer.end_events(self._api)


@asynccontextmanager
async def exchange(backend: Backend, call: Call) -> AsyncIterator[Reply]:
    backend.load += 1
    outcome = "cancelled"
    try:
        # A response that is left unread takes its connection with it, which is how the server learns of it.
        async with await backend.wait_for(backend.send(call)) as response:
            yield await read_reply(backend, response, call.api)
        outcome = "answered"
    except HttpError as error:
        outcome = "failed" if isinstance(error, ServerFault) else "refused"
        raise
    finally:
        backend.load -= 1
        backend.outcomes[outcome] += 1
