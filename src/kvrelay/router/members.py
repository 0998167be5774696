"""Which servers there are: those that were named, and the addresses that a DNS name has for now."""

import asyncio
import logging
import socket
from collections.abc import Callable, Sequence
from urllib.parse import urlsplit

from kvrelay.router.backend import Backend
from kvrelay.router.fleet import Fleet

log = logging.getLogger(__name__)

DNS_SCHEME = "dns+http"
RESOLVE_INTERVAL_S = 5.0
RESOLVE_TIMEOUT_S = 5.0
MAX_ADDRESSES = 1024


class Members:
    """Keeps each fleet's servers in step with its URLs, and has them watched. Fleets may share a server."""

    def __init__(self, urls: dict[Fleet, Sequence[str]], connect: Callable[[str], Backend]) -> None:
        self.backends: dict[str, Backend] = {}
        """With those that have left, until their last request ends."""
        self._urls, self._connect = urls, connect
        self._names = {url: _Name(url) for group in urls.values() for url in group if url.startswith(DNS_SCHEME)}
        self._watches: dict[Backend, asyncio.Task[None]] = {}
        self._following: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Returns once each server has been checked."""
        await self._refresh()
        if self._names:
            self._following = asyncio.create_task(self._follow())

    def stop(self) -> None:
        for task in filter(None, (self._following, *self._watches.values())):
            task.cancel()

    async def _follow(self) -> None:
        while True:
            await asyncio.sleep(RESOLVE_INTERVAL_S)
            await self._refresh()

    async def _refresh(self) -> None:
        await asyncio.gather(*(name.resolve() for name in self._names.values()))
        wanted = {fleet: self._expand(urls) for fleet, urls in self._urls.items()}
        current = dict.fromkeys(url for urls in wanted.values() for url in urls)
        joined = [self._connect(url) for url in current if url not in self.backends]
        self.backends |= {backend.url: backend for backend in joined}
        for fleet, urls in wanted.items():
            fleet.set_backends([self.backends[url] for url in urls])
        for backend in [each for url, each in self.backends.items() if url not in current and not each.load]:
            log.info("%s has left", backend.url)
            self._watches.pop(self.backends.pop(backend.url)).cancel()
        await asyncio.gather(*(backend.check() for backend in joined))
        self._watches |= {backend: asyncio.create_task(backend.watch()) for backend in joined}

    def _expand(self, urls: Sequence[str]) -> list[str]:
        groups = (self._names[url].urls if url in self._names else [url] for url in urls)
        return list(dict.fromkeys(url for group in groups for url in group))


class _Name:
    def __init__(self, url: str) -> None:
        self.urls: list[str] = []
        self._parts = urlsplit(url)
        self._is_failing = False

    async def resolve(self) -> None:
        """A failure keeps the last answer, since servers outlive their name server."""
        host, port, path = self._parts.hostname or "", self._parts.port or 80, self._parts.path
        try:
            async with asyncio.timeout(RESOLVE_TIMEOUT_S):
                addresses = await addresses_of(host)
        except OSError as error:
            if not self._is_failing:
                log.warning("cannot resolve %s, and will keep trying: %s", host, error.strerror or "no answer")
            self._is_failing = True
        else:
            self._is_failing = False
            self.urls = [f"http://{address}:{port}{path}" for address in sorted(addresses)[:MAX_ADDRESSES]]


async def addresses_of(host: str) -> set[str]:
    """As a URL has them. Of one family, or a server that has both would count twice."""
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    addresses = {str(each[4][0]) for each in found}
    return {each for each in addresses if ":" not in each} or {f"[{each}]" for each in addresses}
