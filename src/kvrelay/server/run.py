"""A server's life: start, serve, and stop on a signal or when the engine dies."""

import gc
import logging
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

from kvrelay.config.settings import Settings
from kvrelay.errors import ConfigError, EngineError
from kvrelay.frontend.frontend import Frontend
from kvrelay.server.http_server import HttpServer
from kvrelay.server.start_up import loading, summary
from kvrelay.web.listener import Listener

if TYPE_CHECKING:
    from kvrelay.server.grpc.server import GrpcServer

log = logging.getLogger(__name__)


def serve(settings: Settings, host: str, port: int, model_name: str, api_key: str | None, *, grpc: bool) -> None:
    """Returns after a signal to stop, whose handlers it takes over for good. Raises if the engine dies."""
    if model_name in settings.lora_adapters:
        raise ConfigError(f"the adapter {model_name!r} has the served model's name, so no client could choose it")
    server_class = _import_grpc_server() if grpc else HttpServer
    with ExitStack() as cleanup:
        listener = cleanup.enter_context(closing(Listener(host, port)))
        url = f"grpc://{listener.address}" if grpc else listener.url
        listener.warn_if_unguarded(api_key)
        with loading(settings.model):
            frontend = cleanup.enter_context(closing(Frontend(settings)))
        if defaults := frontend.defaults.describe():
            log.info("sampling defaults from generation_config.json: %s", defaults)
        server = server_class(frontend, settings, model_name, api_key)
        gc.freeze()  # or each full collection would walk the imported libraries, and stall every stream
        engine_failure = server.run(listener, lambda: log.info("%s", summary(model_name, url, frontend.info)))
    if engine_failure:
        raise EngineError(engine_failure)


def _import_grpc_server() -> "type[GrpcServer]":
    try:
        from kvrelay.server.grpc.server import GrpcServer
    except ModuleNotFoundError as error:
        raise ConfigError(f"--grpc needs an optional extra: pip install 'kvrelay[grpc]' ({error})") from None
    return GrpcServer
