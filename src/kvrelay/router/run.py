"""A router's life: start, serve, and stop on a signal."""

import asyncio
import gc
import logging
import resource
import signal
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager

import uvicorn

from kvrelay.router.app import create_app
from kvrelay.router.options import RouterOptions
from kvrelay.router.router import Router, open_router
from kvrelay.server.listener import Listener

log = logging.getLogger(__name__)

GRACE_S = 5
"""How long open requests may run on after a signal."""
KEEP_ALIVE_S = 75
MAX_CONNECTIONS = 16384


def run_router(options: RouterOptions, host: str, port: int) -> None:
    """Returns after SIGTERM or SIGINT, whose handlers it takes over for good."""
    with closing(Listener(host, port)) as listener:
        if not options.api_key and not listener.is_loopback:
            log.warning("listening on %s with no API key: anyone who can reach it can use it", listener.url)
        asyncio.run(_serve(options, listener))


async def _serve(options: RouterOptions, listener: Listener) -> None:
    async with open_router(options) as router:
        server = RouterServer(router, options.api_key)
        gc.freeze()  # or each full collection would walk the imported libraries, and stall every stream
        sockets = [listener.open()]
        log.info("routing at %s, by the policy %s", listener.url, options.policy)
        await server.serve(sockets)


class RouterServer(uvicorn.Server):
    def __init__(self, router: Router, api_key: str | None) -> None:
        config = uvicorn.Config(
            create_app(router, api_key),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,
            limit_concurrency=_claim_connections(),
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_graceful_shutdown=GRACE_S + 2,  # for clients that do not even read their error
        )
        super().__init__(config)
        self._router = router

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn would raise the signal again on its way out, and cut short the last releases.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.handle_exit)
        yield

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("stopping")
        asyncio.get_running_loop().call_later(GRACE_S, self._router.end_requests)
        await super().shutdown(sockets)


def _claim_connections() -> int:
    """How many clients there are files for. Each needs one to a server too, and out of files all would look down."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return min(MAX_CONNECTIONS, most // 3)
