"""Fetches images, from the hosts that the operator lists and from no others.

It uses httpx, since aiohttp would fetch another URL than it was given: it drops line breaks, and undoes escapes that a
signed URL depends on.
"""

import asyncio
import ssl
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property

import httpx

from kvrelay.errors import ConfigError, RequestError
from kvrelay.system.network import split_address
from kvrelay.system.sizes import format_size

FETCH_TIMEOUT_S = 10.0
"""For all the images of one request."""
MAX_REDIRECTS = 3

_DEFAULT_PORTS = {"http": 80, "https": 443}
_HEADERS = {"accept": "image/png, image/jpeg, image/webp, image/gif", "accept-encoding": "identity"}


class Fetcher:
    """Blocks, and is safe to use from several threads."""

    def __init__(self, allowed_hosts: Sequence[str]) -> None:
        self._allowed = set(map(_parse_host, allowed_hosts))

    def fetch(self, url: str, max_bytes: int, timeout_s: float) -> bytes:
        # Only a coroutine can be stopped wherever it waits, and the caller's thread may have a loop of its own.
        with ThreadPoolExecutor(1, thread_name_prefix="kvrelay-fetch") as thread:
            return thread.submit(asyncio.run, self._fetch_in_time(url, max_bytes, timeout_s)).result()

    async def _fetch_in_time(self, url: str, max_bytes: int, timeout_s: float) -> bytes:
        try:
            async with asyncio.timeout(timeout_s):
                return await self._follow(self._checked(httpx.URL(url)), max_bytes)
        except TimeoutError:
            raise _refusal(f"fetching a request's images may take {FETCH_TIMEOUT_S:g} s, and took longer") from None
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise _refusal(f"it cannot be fetched: {str(error) or type(error).__name__}") from None

    async def _follow(self, url: httpx.URL, max_bytes: int) -> bytes:
        async with httpx.AsyncClient(headers=_HEADERS, verify=self._tls, timeout=None, trust_env=False) as client:
            for _ in range(1 + MAX_REDIRECTS):
                async with client.stream("GET", url) as response:
                    if response.next_request is None:
                        return await _read_body(response, max_bytes)
                    url = self._checked(response.next_request.url)
        raise _refusal(f"its URL redirects more than {MAX_REDIRECTS} times")

    def _checked(self, url: httpx.URL) -> httpx.URL:
        """Takes the very object that is then connected to, so that no two parsers can disagree on its host."""
        port = _DEFAULT_PORTS.get(url.scheme) if url.port is None else url.port
        if url.scheme not in _DEFAULT_PORTS or not port or not 0 < port < 65536:
            raise _refusal("its URL must be http: or https:, with a valid port")
        if not self._allowed & {(url.host.lower(), None), (url.host.lower(), port)}:
            host = url.netloc.decode()[:256]
            raise _refusal(f"host {host!r} is not in the server's allowed_media_hosts; send a data: URL instead")
        return url

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return ssl.create_default_context()


async def _read_body(response: httpx.Response, max_bytes: int) -> bytes:
    if response.status_code != httpx.codes.OK:
        raise _refusal(f"its host answered with status {response.status_code}")
    body = bytearray()
    async for piece in response.aiter_raw():  # never inflated, so the limit holds for memory too
        body += piece
        if len(body) > max_bytes:
            raise _refusal(f"its file is larger than {format_size(max_bytes)}")
    return bytes(body)


def _parse_host(entry: str) -> tuple[str, int | None]:
    with suppress(ValueError, httpx.InvalidURL):
        host, port = split_address(entry)
        return httpx.URL(host=host).host, port  # spelt as a URL's host will be
    raise ConfigError(f"allowed_media_hosts takes HOST or HOST:PORT, with no scheme, path or wildcard, not {entry!r}")


def _refusal(reason: str) -> RequestError:
    return RequestError("messages", reason)
