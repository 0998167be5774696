"""A server's life: start, serve, and stop on a signal or when the engine dies."""

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager

import uvicorn

from kvrelay.config.settings import Settings
from kvrelay.config.sizes import format_size
from kvrelay.errors import ConfigError, EngineError
from kvrelay.llm.client import EngineClient
from kvrelay.llm.frontend import Frontend
from kvrelay.llm.messages import Ready
from kvrelay.server.app import create_app
from kvrelay.server.listener import Listener

log = logging.getLogger(__name__)

GRACE_S = 5
"""How long open requests may run on after a signal."""
LINGER_S = 2
"""How long `/health` reports a dead engine before the process exits."""
KEEP_ALIVE_S = 75
"""Longer than clients and proxies keep an idle connection, so that they never write to one that is closing."""
SPARE_CONNECTIONS = 1024


def serve(settings: Settings, host: str, port: int, model_name: str, api_key: str | None) -> None:
    """Returns after SIGTERM or SIGINT, whose handlers it takes over for good. Raises if the engine dies."""
    if model_name in settings.lora_adapters:
        raise ConfigError(f"the adapter {model_name!r} has the served model's name, so no client could choose it")
    with closing(Listener(host, port)) as listener:
        if not api_key and not listener.is_loopback:
            log.warning("listening on %s with no API key: anyone who can reach it can use it", listener.url)
        log.info("loading %s", settings.model)
        with closing(Frontend(settings)) as frontend:
            server = _Server(_http_config(frontend, settings, model_name, api_key), frontend.engine)
            gc.freeze()  # or each full collection would walk the imported libraries, and stall every stream
            sockets = [listener.open()]
            log.info("%s", _summary(model_name, listener.url, frontend.info))
            server.run(sockets)
    if server.engine_failure:
        raise EngineError(server.engine_failure)


def _http_config(frontend: Frontend, settings: Settings, model_name: str, api_key: str | None) -> uvicorn.Config:
    return uvicorn.Config(
        create_app(frontend, model_name, api_key),
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        limit_concurrency=settings.max_batch_size + settings.max_queued_requests + SPARE_CONNECTIONS,
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=GRACE_S + 2,  # for clients that do not even read their error
    )


def _summary(model_name: str, url: str, info: Ready) -> str:
    rows = {
        "model": f"{format_size(info.weight_bytes)} of {info.dtype} on {info.device}, context {info.max_seq_len:,}",
        "cache": f"{info.cache_tokens:,} tokens ({format_size(info.cache_bytes)}), blocks of {info.tokens_per_block}",
        "pool": info.pool or "none",
        "lora": ", ".join(info.adapters),
        "with": "; ".join(info.features),
    }
    return "\n".join([f"serving {model_name} at {url}", *(f"  {label:7}{row}" for label, row in rows.items() if row)])


class _Server(uvicorn.Server):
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
            await asyncio.sleep(LINGER_S)
            return True
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("stopping")
        asyncio.get_running_loop().call_later(GRACE_S, self._engine.end_requests, "the server is shutting down")
        await super().shutdown(sockets)
