"""Serves HTTP until a signal comes or the engine dies."""

import asyncio
from collections.abc import Callable
from functools import partial

from starlette.types import ASGIApp

from kvrelay.config.settings import Settings
from kvrelay.frontend.client import EngineClient
from kvrelay.frontend.frontend import Frontend
from kvrelay.server.app import create_app
from kvrelay.web import lifetime
from kvrelay.web.drain import STOP_REASON, Drain
from kvrelay.web.listener import Listener
from kvrelay.web.server import WebServer


class HttpServer:
    def __init__(self, frontend: Frontend, settings: Settings, model_name: str, api_key: str | None) -> None:
        app = create_app(frontend, model_name, api_key)
        drain = Drain(settings.shutdown_timeout, partial(frontend.engine.end_requests, STOP_REASON))
        self._server = _EngineWatcher(app, frontend.engine, drain, lifetime.max_connections(settings))

    def run(self, listener: Listener, announce: Callable[[], None]) -> str | None:
        """Returns why the engine died, if it did."""
        sockets = [listener.open()]
        announce()
        self._server.run(sockets)
        return self._server.engine_failure


class _EngineWatcher(WebServer):
    def __init__(self, app: ASGIApp, engine: EngineClient, drain: Drain, connections: int) -> None:
        super().__init__(app, drain, connections=connections, files_each=1)
        self._engine = engine
        self.engine_failure: str | None = None

    async def on_tick(self, counter: int) -> bool:
        if self._engine.stop_reason and not self._drain.is_stopping:
            self.engine_failure = self._engine.stop_reason
            await asyncio.sleep(lifetime.LINGER_S)
            return True
        return await super().on_tick(counter)
