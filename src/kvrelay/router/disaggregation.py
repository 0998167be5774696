"""Has one server compute a prompt, and another generate from its pages."""

import asyncio
import logging
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass

import aiohttp
from msgspec import Raw

from kvrelay.errors import RequestError
from kvrelay.router.backend import Backend
from kvrelay.router.body import Json
from kvrelay.router.call import Call
from kvrelay.router.fleet import Fleet
from kvrelay.router.reply import object_at, parse
from kvrelay.web.apis import Api
from kvrelay.web.errors import HttpError
from kvrelay.web.responder import Writer

log = logging.getLogger(__name__)

RELEASE_TIMEOUT_S = 5
MAX_RELEASES = 4096
_PARAMS = "disaggregated_params"
_USAGE_PATHS = (("usage",), ("response", "usage"), ("message", "usage"))


@dataclass(frozen=True, slots=True)
class _Context:
    """A prompt whose pages a context server holds."""

    backend: Backend
    params: Json
    usage: Json
    api: Api

    def amend(self, document: bytes) -> object:
        """To the generation server a hand-off is no hit, so only the context server knows what was reused."""
        if b'"%b"' % self.api.prompt_count.encode() not in document:
            return Raw(document)
        reply = parse(document)
        if not (usage := next(filter(None, (object_at(reply, *path) for path in _USAGE_PATHS)), None)):
            return Raw(document)
        usage |= {name: self.usage[name] for name in self.api.cache_counts if name in self.usage}
        return reply


class Disaggregation:
    def __init__(self, context: Fleet, generation: Fleet) -> None:
        self._context, self._generation = context, generation
        self._releases: set[asyncio.Task[None]] = set()
        self._has_warned = False
        self.outcomes = Counter[str]()

    async def respond(self, call: Call, writer: Writer) -> None:
        if call.fields.get(_PARAMS) is not None:
            raise RequestError(_PARAMS, f"{_PARAMS} is set by this router, and cannot be sent to it")
        context = None if call.is_a_batch else await self._compute(call)
        if not (context and await self._hand_off(context, call, writer)):
            self.outcomes["skipped"] += 1
            await self._generation.relay(call, writer)

    async def finish_releases(self) -> None:
        await asyncio.gather(*self._releases)

    async def _compute(self, call: Call) -> _Context | None:
        """None after any fault or refusal. If the request is to blame, a generation server will say so too."""
        asked = call.changed("stream_options", stream=False, **{_PARAMS: {"request_type": "context_only"}})
        try:
            async with self._context.ask(asked) as reply:
                document = parse(reply.first.data)
        except HttpError as error:
            if error.param == _PARAMS:
                self._warn(f"a context server said: {error}")
            return None
        if not (params := object_at(document, "choices", 0, _PARAMS) or object_at(document, _PARAMS)):
            self._warn(f"{reply.backend.url} gave no {_PARAMS}")
            return None
        return _Context(reply.backend, params, object_at(document, "usage"), call.api)

    async def _hand_off(self, context: _Context, call: Call, writer: Writer) -> bool:
        """False, with nothing written, if the generation server will not take the ticket."""
        with ExitStack() as unless_collected:

            def note_collected() -> None:
                unless_collected.pop_all()
                self.outcomes["completed"] += 1

            unless_collected.callback(self._start_release, context, call)
            asked = call.changed(**{_PARAMS: context.params})
            try:
                await self._generation.relay(asked, writer, on_first_token=note_collected, amend=context.amend)
            except HttpError as error:
                if error.param != _PARAMS:
                    raise
                self._warn(f"a generation server said: {error}")
                return False
        return True

    def _start_release(self, context: _Context, call: Call) -> None:
        """In a task of its own, since the request's may be the one that was cancelled."""
        self.outcomes["released"] += 1
        if len(self._releases) < MAX_RELEASES:  # else the context server's own timeout frees the pages
            release = Call("/release_handoff", call.headers, {_PARAMS: context.params})
            self._releases.add(task := asyncio.create_task(_release(context.backend, release)))
            task.add_done_callback(self._releases.discard)

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("serving a request without a hand-off (/metrics counts any more), since %s", reason)


async def _release(backend: Backend, call: Call) -> None:
    try:
        async with asyncio.timeout(RELEASE_TIMEOUT_S), await backend.send(call) as response:
            response.raise_for_status()
    except (aiohttp.ClientError, TimeoutError):
        log.warning("%s did not release a hand-off, and may hold its pages until its timeout", backend.url)
