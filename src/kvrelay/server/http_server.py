"""Serves HTTP until a signal comes or the engine dies."""

import asyncio
import logging
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn

from kvrelay.config.settings import Settings
from kvrelay.llm.client import EngineClient
from kvrelay.llm.frontend import Frontend
from kvrelay.server import lifetime
from kvrelay.server.app import create_app
from kvrelay.server.listener import Listener

log = logging.getLogger(__name__)

KEEP_ALIVE_S = 75
"""Longer than clients and proxies keep an idle connection, so that they never write to one that is closing."""


class HttpServer:
    def __init__(self, frontend: Frontend, settings: Settings, model_name: str, api_key: str | None) -> None:
        config = uvicorn.Config(
            create_app(frontend, model_name, api_key),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,
            limit_concurrency=lifetime.max_connections(settings),
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_graceful_shutdown=lifetime.CLOSE_S,
        )
        self._server = _Uvicorn(config, frontend.engine)

    def run(self, listener: Listener, announce: Callable[[], None]) -> str | None:
        """Returns why the engine died, if it did."""
        sockets = [listener.open()]
        announce()
        self._server.run(sockets)
        return self._server.engine_failure


class _Uvicorn(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, engine: EngineClient) -> None:
        super().__init__(config)
        self._engine = engine
        self.engine_failure: str | None = None

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn would raise the signal again on its way out, and cut short the engine's last saves.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.handle_exit)
        yield

    async def on_tick(self, counter: int) -> bool:
        # A supervisor may signal the engine together with us, which is no failure.
        if self._engine.stop_reason and not self.should_exit:
            self.engine_failure = self._engine.stop_reason
            await asyncio.sleep(lifetime.LINGER_S)
            return True
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("stopping")
        lifetime.end_requests_after_grace(self._engine)
        await super().shutdown(sockets)
