"""The router's servers, and their upkeep."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp

from kvrelay.config.settings import SHUTDOWN_TIMEOUT_S
from kvrelay.router.adapters import FleetAdapters
from kvrelay.router.backend import Backend
from kvrelay.router.call import Call
from kvrelay.router.disaggregation import Disaggregation
from kvrelay.router.fleet import Fleet
from kvrelay.router.members import Members
from kvrelay.router.policies import POLICIES, LeastLoad
from kvrelay.router.steering import steer
from kvrelay.router.stored_responses import StoredResponses
from kvrelay.web.responder import Writer

CONNECT_TIMEOUT_S = 5
KEEP_ALIVE_S = 4
"""Shorter than servers keep an idle connection, so that no request is written to one that is closing."""


@dataclass(frozen=True, slots=True, kw_only=True)
class RouterOptions:
    servers: list[str]
    """Those that write the replies: all of them, or the generation servers."""
    context_servers: list[str]
    policy: str
    reply_timeout_s: float
    api_key: str | None
    shutdown_timeout_s: float = SHUTDOWN_TIMEOUT_S


class Router:
    def __init__(self, options: RouterOptions, session: aiohttp.ClientSession) -> None:
        context, self._servers = (Fleet(POLICIES[options.policy]()) for _ in range(2))
        self._for_lookups = Fleet(LeastLoad())  # so that they take no completion's turn
        self._members = Members(
            {context: options.context_servers, self._servers: options.servers, self._for_lookups: options.servers},
            lambda url: Backend(url, session, options.reply_timeout_s, options.api_key),
        )
        self._computing = context if options.context_servers else self._servers
        self._adapters = FleetAdapters()
        self.stored = StoredResponses(self._servers)
        self.disaggregation = Disaggregation(context, self._servers) if options.context_servers else None

    @property
    def backends(self) -> list[Backend]:
        return list(self._members.backends.values())

    @property
    def can_serve(self) -> bool:
        return any(backend.is_up for backend in self._servers.backends)

    async def generate(self, call: Call, writer: Writer) -> None:
        call = self._adapters.versioned(await self.stored.with_items(call))
        await (self.disaggregation.respond(call, writer) if self.disaggregation else self._servers.relay(call, writer))

    async def look_up(self, call: Call, writer: Writer) -> None:
        await self._for_lookups.relay(self._adapters.versioned(await self.stored.with_items(call)), writer)

    async def steer(self, call: Call, writer: Writer) -> None:
        await steer(self.backends, self._computing, self._adapters.versioned(call), writer)

    async def change_adapter(self, call: Call) -> str:
        return await self._adapters.change(self.backends, call)

    async def watch_servers(self) -> None:
        """Returns once each has been checked."""
        await self._members.start()

    def end_requests(self) -> None:
        """For good. Each client gets an error."""
        self._members.stop()
        for backend in self.backends:
            backend.abandon()


@asynccontextmanager
async def open_router(options: RouterOptions) -> AsyncIterator[Router]:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S),  # the listener bounds their number
        timeout=aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT_S),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=["accept-encoding"],
    ) as session:
        router = Router(options, session)
        await router.watch_servers()
        try:
            yield router
        finally:
            router.end_requests()
            if router.disaggregation:
                await router.disaggregation.finish_releases()
