"""One server behind the router: its health, its load, and the waits for it."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable
from contextlib import suppress
from typing import TypeVar

import aiohttp
import msgspec

from kvrelay.core.stats import PoolHealth
from kvrelay.router import cache_size
from kvrelay.router.call import Call
from kvrelay.system.sizes import MIB
from kvrelay.web.errors import HttpError

log = logging.getLogger(__name__)

T = TypeVar("T")

CHECK_INTERVAL_S = 1.0
CHECK_TIMEOUT_S = 5.0
MISSED_CHECKS_UNTIL_SILENT = 3
MAX_PAGE_BYTES = 4 * MIB


class _Health(msgspec.Struct):
    pool: PoolHealth | None = None


class ServerFault(HttpError):
    """One server could not answer, so another might. The message is for clients, and names no address."""


def no_server() -> ServerFault:
    return ServerFault(503, "no server is available", code="no_server")


class Backend:
    def __init__(self, url: str, session: aiohttp.ClientSession, reply_timeout_s: float, api_key: str | None) -> None:
        self.url = url
        self.is_up: bool | None = None
        """None until it has been checked."""
        self.load = 0
        """Requests that are open on it."""
        self.cache_tokens = cache_size.DEFAULT_CACHE_TOKENS
        self.pool: PoolHealth | None = None
        self.restarts = 0
        self.outcomes = Counter[str]()
        self._session, self._reply_timeout_s = session, reply_timeout_s
        self._own_headers = [("authorization", f"Bearer {api_key}")] if api_key else []
        self._knows_size = False
        self._missed_checks = 0
        self._waits: set[asyncio.Timeout] = set()

    @property
    def is_silent(self) -> bool:
        """Frozen or cut off. Unlike a server that is only down, it would not even refuse a request."""
        return self._missed_checks >= MISSED_CHECKS_UNTIL_SILENT

    async def send(self, call: Call) -> aiohttp.ClientResponse:
        """Returns once the status has come. It has no deadline of its own."""
        url = self.url + call.path + (call.query and f"?{call.query}")
        headers = [*call.headers, ("content-type", "application/json")]
        return await self._session.request(
            call.method, url, data=call.encoded_body(), headers=headers, allow_redirects=False
        )

    async def wait_for(self, step: Awaitable[T]) -> T:
        """Raises `ServerFault` if the connection fails, the deadline passes, or the server is found to be silent."""
        deadline = asyncio.timeout(0 if self.is_silent else self._reply_timeout_s)
        self._waits.add(deadline)
        try:
            async with deadline:
                return await step
        except aiohttp.ClientError as error:
            self._note_health(_describe(error))
            raise ServerFault(502, "the connection to the server failed") from None
        except TimeoutError:
            raise ServerFault(504, "the router gave up waiting for the server") from None
        finally:
            self._waits.discard(deadline)

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(CHECK_INTERVAL_S)
            await self.check()

    async def check(self) -> None:
        try:
            status, page = await self._get("/health", [])
            fault = None if status == 200 else f"/health answered {status}"
            self.pool = _pool_health(page)
        except TimeoutError:
            self._miss_check()
            return
        except aiohttp.ClientError as error:
            fault = _describe(error)  # its open requests are left alone, as a server that is stopping finishes them
            if self._knows_size and isinstance(error, aiohttp.ClientConnectorError):
                self.restarts, self._knows_size = self.restarts + 1, False  # whatever listens there next starts empty
        self._missed_checks = 0
        self._note_health(fault)
        if not (fault or self._knows_size):
            with suppress(TimeoutError, aiohttp.ClientError):  # the next check tries again
                self.cache_tokens, self._knows_size = await self._ask_cache_size(), True

    def abandon(self) -> None:
        """End every wait for it, and begin none until it answers a check."""
        self.is_up, self._missed_checks = False, MISSED_CHECKS_UNTIL_SILENT
        for deadline in self._waits:
            if not deadline.expired():
                deadline.reschedule(0)

    async def _ask_cache_size(self) -> int:
        for path, read in cache_size.SOURCES.items():
            if tokens := read((await self._get(path, self._own_headers))[1]):
                return tokens
        log.info("%s does not give its cache's size, so %d tokens are assumed", self.url, self.cache_tokens)
        return self.cache_tokens

    async def _get(self, path: str, headers: list[tuple[str, str]]) -> tuple[int, bytes]:
        """The status, and as much of the body as is allowed."""
        page = bytearray()
        async with asyncio.timeout(CHECK_TIMEOUT_S), await self.send(Call(path, headers, None, "GET")) as response:
            while len(page) < MAX_PAGE_BYTES and (piece := await response.content.readany()):
                page += piece
            return response.status, bytes(page)

    def _miss_check(self) -> None:
        self._missed_checks += 1
        self._note_health(f"/health did not answer within {CHECK_TIMEOUT_S:g} s")
        if self.is_silent:
            self.abandon()

    def _note_health(self, fault: str | None) -> None:
        if fault and self.is_up is not False:
            log.warning("%s is down: %s", self.url, fault)
        elif not fault and not self.is_up:
            log.info("%s is up", self.url)
        self.is_up = not fault


def _pool_health(page: bytes) -> PoolHealth | None:
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(page, type=_Health).pool
    return None


def _describe(error: aiohttp.ClientError) -> str:
    """Not the error's own text, which may quote a reply."""
    return getattr(error, "strerror", None) or type(error).__name__
