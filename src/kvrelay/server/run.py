"""A server's life: start, serve, and stop on a signal or when the engine dies."""

import asyncio
import gc
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING

from kvrelay.config.settings import Settings
from kvrelay.core.messages import Ready
from kvrelay.errors import ConfigError, EngineError
from kvrelay.frontend.frontend import Frontend
from kvrelay.server.app import create_app
from kvrelay.system.sizes import format_size
from kvrelay.web.drain import LINGER_S, STOP_REASON, Drain
from kvrelay.web.exchange import Report
from kvrelay.web.listener import Listener, max_connections
from kvrelay.web.server import WebServer

if TYPE_CHECKING:
    from kvrelay.server.grpc.server import GrpcServer
    from kvrelay.server.tracing import Tracer

log = logging.getLogger(__name__)

REMIND_EVERY_S = 20.0


def serve(settings: Settings, host: str, port: int, model_name: str, api_key: str | None, *, grpc: str | None) -> None:
    """Returns after a signal to stop, whose handlers it takes over for good. Raises if the engine dies.

    `grpc` names the protocol to serve in place of HTTP.
    """
    if model_name in settings.lora_adapters:
        raise ConfigError(f"the adapter {model_name!r} has the served model's name, so no client could choose it")
    make_server: Callable[..., GrpcServer | HttpServer] = _import_grpc_server(grpc) if grpc else HttpServer
    with ExitStack() as cleanup:
        listener = cleanup.enter_context(closing(Listener(host, port)))
        url = f"grpc://{listener.address}" if grpc else listener.url
        listener.warn_if_unguarded(api_key)
        endpoint = settings.otlp_traces_endpoint
        reports = [cleanup.enter_context(closing(_start_tracer(endpoint))).report] if endpoint else []
        with _loading(settings.model):
            frontend = cleanup.enter_context(closing(Frontend(settings)))
        if defaults := frontend.defaults.describe():
            log.info("sampling defaults from generation_config.json: %s", defaults)
        server = make_server(frontend, settings, model_name, api_key, reports)
        gc.freeze()  # or each full collection would walk the imported libraries, and stall every stream
        announce = partial(log.info, "%s", _summary(model_name, url, frontend.info))
        engine_failure = server.serve_until_stopped(listener, announce)
    if engine_failure:
        raise EngineError(engine_failure)


def _import_grpc_server(protocol: str) -> "Callable[..., GrpcServer]":
    try:
        from kvrelay.server.grpc.server import GrpcServer

        if protocol == "openengine":
            from kvrelay.server.grpc.openengine.control import add_services
        else:
            from kvrelay.server.grpc.smg.service import add_services
    except ModuleNotFoundError as error:
        if (error.name or "").startswith("openengine"):
            message = (
                "--grpc-protocol openengine needs OpenEngine's Python bindings; docs/grpc.md shows how to get them"
            )
            raise ConfigError(f"{message} ({error})") from None
        raise ConfigError(f"--grpc needs an optional extra: pip install 'kvrelay[grpc]' ({error})") from None
    return partial(GrpcServer, add_services)


def _start_tracer(endpoint: str) -> "Tracer":
    try:
        from kvrelay.server.tracing import Tracer
    except ModuleNotFoundError as error:
        raise ConfigError(f"tracing needs an optional extra: pip install 'kvrelay[tracing]' ({error})") from None
    return Tracer(endpoint)


class HttpServer(WebServer):
    def __init__(
        self, frontend: Frontend, settings: Settings, model_name: str, api_key: str | None, reports: Sequence[Report]
    ) -> None:
        pool = settings.kv_connector_config.store if settings.kv_connector_config else None
        app = create_app(frontend, model_name, api_key, settings.response_store_size, pool)
        drain = Drain(settings.shutdown_timeout, partial(frontend.engine.end_requests, STOP_REASON))
        reports = [app.state.count_http, *reports]
        super().__init__(app, drain, connections=max_connections(settings), files_each=1, reports=reports)
        self._engine = frontend.engine
        self._engine_failure: str | None = None

    def serve_until_stopped(self, listener: Listener, announce: Callable[[], None]) -> str | None:
        """Returns why the engine died, if it did."""
        sockets = [listener.open()]
        announce()
        self.run(sockets)
        return self._engine_failure

    async def on_tick(self, counter: int) -> bool:
        if self._engine.stop_reason and not self._drain.is_stopping:
            self._engine_failure = self._engine.stop_reason
            await asyncio.sleep(LINGER_S)
            return True
        return await super().on_tick(counter)


@contextmanager
def _loading(model: str) -> Iterator[None]:
    """Logs the start, the end, and now and then that it goes on: reading a large model takes minutes."""
    began, ended = time.monotonic(), threading.Event()

    def remind() -> None:
        while not ended.wait(REMIND_EVERY_S):
            log.info("still loading, after %.0f s", time.monotonic() - began)

    log.info("loading %s", model)
    threading.Thread(target=remind, name="kvrelay-loading", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
    log.info("loaded in %.1f s", time.monotonic() - began)


def _summary(model_name: str, url: str, info: Ready) -> str:
    rows = {
        "model": f"{format_size(info.weight_bytes)} of {info.dtype} on {info.device}, context {info.max_seq_len:,}",
        "cache": f"{info.cache_tokens:,} tokens ({format_size(info.cache_bytes)}), blocks of {info.tokens_per_block}",
        "pool": info.pool or "none",
        "lora": ", ".join(info.adapters),
        "with": "; ".join(info.features),
    }
    return "\n".join([f"serving {model_name} at {url}", *(f"  {label:7}{row}" for label, row in rows.items() if row)])
