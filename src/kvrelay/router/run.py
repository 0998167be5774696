"""A router's life: check the servers' URLs, serve, and stop on a signal."""

import asyncio
import gc
import logging
from contextlib import closing
from urllib.parse import urlsplit

from kvrelay.errors import ConfigError
from kvrelay.router.app import create_app
from kvrelay.router.members import DNS_SCHEME
from kvrelay.router.router import RouterOptions, open_router
from kvrelay.system.sizes import MIB
from kvrelay.web.drain import Drain
from kvrelay.web.listener import Listener
from kvrelay.web.server import WebServer

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 16384


def run_router(options: RouterOptions, host: str, port: int) -> None:
    """Returns after a signal to stop, whose handlers it takes over for good."""
    with closing(Listener(host, port)) as listener:
        _refuse_own_address(options, listener)
        listener.warn_if_unguarded(options.api_key)
        asyncio.run(_serve(options, listener))


def base_urls(urls: list[str]) -> list[str]:
    """Each once, as routes are appended to it. `HOST:PORT` and an OpenAI client's `.../v1` are taken too."""
    return list(dict.fromkeys(map(_base_url, urls)))


def _base_url(given: str) -> str:
    url = given.strip() if "://" in given else f"http://{given.strip()}"
    if "@" in url:
        raise ConfigError("a server's URL cannot hold a password; the servers get the client's Authorization header")
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "").encode("idna")
        if (
            parts.scheme in ("http", "https", DNS_SCHEME)
            and host
            and parts.port != 0
            and not (parts.query or parts.fragment)
        ):
            return parts.geturl().rstrip("/").removesuffix("/v1")
    except ValueError:
        pass
    raise ConfigError(f"a server's URL must be like http://HOST:PORT or {DNS_SCHEME}://NAME:PORT, not {given!r}")


def _refuse_own_address(options: RouterOptions, listener: Listener) -> None:
    """Servers and the router have the same default port, and one request would go round until no file is left."""
    for url in (*options.servers, *options.context_servers):
        parts = urlsplit(url)
        if listener.is_at(parts.hostname or "", parts.port or 80):
            raise ConfigError(f"{url} is the router's own address; give the router another --port")


async def _serve(options: RouterOptions, listener: Listener) -> None:
    async with open_router(options) as router:
        app = create_app(router, options.api_key)
        drain = Drain(options.shutdown_timeout_s, router.end_requests)
        # A client needs a connection to a server too, and with no files left all servers would look down.
        server = WebServer(app, drain, connections=MAX_CONNECTIONS, files_each=2)
        gc.freeze()  # or each full collection would walk the imported libraries, and stall every stream
        _keep_freed_memory()
        sockets = [listener.open()]
        log.info("routing at %s, by the policy %s", listener.url, options.policy)
        await server.serve(sockets)


def _keep_freed_memory() -> None:
    """Or glibc gives a long body's buffers back to the kernel, and each request faults their pages in again.

    It keeps up to twice the largest block that it has unmapped, so one such block is made and dropped. See mallopt(3).
    """
    bytes(4 * MIB)
