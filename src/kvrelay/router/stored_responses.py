"""Finds stored responses. Each is in the memory of the one server that wrote it."""

from collections import OrderedDict
from contextlib import suppress

from msgspec import Raw

from kvrelay.core.affinity import remember
from kvrelay.router.backend import Backend, ServerFault, no_server
from kvrelay.router.body import Json
from kvrelay.router.call import Call
from kvrelay.router.fleet import Fleet, exchange
from kvrelay.router.reply import object_at, parse
from kvrelay.web.errors import HttpError
from kvrelay.web.responder import Writer
from kvrelay.web.response_ids import STORED_ITEMS_ROUTE, ResponseId

MAX_KNOWN_SERVERS = 4096


class StoredResponses:
    """An id names its server's process. The router learns which address that is by asking, so it may restart."""

    def __init__(self, servers: Fleet) -> None:
        self._servers = servers
        self._backends: OrderedDict[bytes, Backend] = OrderedDict()

    async def relay(self, call: Call, response_id: str, writer: Writer) -> None:
        """Passes a call about one response to the server that has it."""
        error: HttpError = no_server()
        for backend in self._likeliest_first(response_id):
            try:
                async with exchange(backend, call) as reply:
                    self._note(response_id, backend)
            except ServerFault as fault:
                error = error if error.status == 404 else fault
            except HttpError as refusal:
                if (error := refusal).status != 404:
                    raise
            else:
                return await writer.json(Raw(reply.first.data))
        raise error

    async def with_items(self, call: Call) -> Call:
        """Adds what the request refers to, so that any server can take it. That server refuses what was not found."""
        if not (missing := call.stored_ids):
            return call
        found: Json = {}
        for backend in self._likeliest_first(missing[0]):
            found |= await self._items(backend, call, missing)
            if not (missing := [each for each in missing if each not in found]):
                break
        return call.changed(stored_items=found)

    async def _items(self, backend: Backend, call: Call, ids: list[str]) -> Json:
        asked = Call(STORED_ITEMS_ROUTE, call.headers, {"ids": ids, "cache_salt": call.fields.get("cache_salt")})
        found: Json = {}
        with suppress(HttpError):
            async with exchange(backend, asked) as reply:
                found = object_at(parse(reply.first.data), "items")
        for each in found:
            self._note(each, backend)
        if ids[0] in found and call.conversation:
            self._servers.suggest(call.conversation, backend)
        return found

    def _likeliest_first(self, given: str) -> list[Backend]:
        known = self._backends.get(parts.server.encode()) if (parts := ResponseId.within(given)) else None
        answering = (each for each in self._servers.backends if not each.is_silent)
        return sorted(answering, key=lambda each: (each is not known, not each.is_up))

    def _note(self, given: str, backend: Backend) -> None:
        if parts := ResponseId.within(given):
            remember(self._backends, parts.server.encode(), backend, MAX_KNOWN_SERVERS)
