"""The router's servers, and their upkeep."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp

from kvrelay.config.settings import SHUTDOWN_TIMEOUT_S
from kvrelay.router.backend import Backend
from kvrelay.router.call import Call
from kvrelay.router.disaggregation import Disaggregation
from kvrelay.router.fleet import Fleet
from kvrelay.router.policies import POLICIES, LeastLoad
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
        urls = (*options.context_servers, *options.servers)
        backends = {url: Backend(url, session, options.reply_timeout_s) for url in urls}
        context, self._servers = (
            Fleet([backends[url] for url in group], POLICIES[options.policy]())
            for group in (options.context_servers, options.servers)
        )
        self._for_lookups = Fleet(self._servers.backends, LeastLoad())  # so that they take no completion's turn
        self._watches: list[asyncio.Task[None]] = []
        self.backends = list(backends.values())
        self.stored = StoredResponses(self._servers)
        self.disaggregation = Disaggregation(context, self._servers) if context.backends else None

    @property
    def can_serve(self) -> bool:
        return any(backend.is_up for backend in self._servers.backends)

    async def generate(self, call: Call, writer: Writer) -> None:
        call = await self.stored.with_items(call)
        await (self.disaggregation.respond(call, writer) if self.disaggregation else self._servers.relay(call, writer))

    async def look_up(self, call: Call, writer: Writer) -> None:
        await self._for_lookups.relay(await self.stored.with_items(call), writer)

    async def watch_servers(self) -> None:
        """Returns once each has been checked."""
        await asyncio.gather(*(backend.check() for backend in self.backends))
        self._watches = [asyncio.create_task(backend.watch()) for backend in self.backends]

    def end_requests(self) -> None:
        """For good. Each client gets an error."""
        for watch in self._watches:
            watch.cancel()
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
