"""Serves gRPC, behind the API key, until a signal comes or the engine dies."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import grpc
from grpc_health.v1.health_pb2_grpc import add_HealthServicer_to_server

from kvrelay.config.settings import Settings
from kvrelay.errors import ConfigError
from kvrelay.frontend.frontend import Frontend
from kvrelay.server.grpc import health
from kvrelay.server.grpc.served import Served
from kvrelay.system.signals import handle_stop_signals
from kvrelay.system.sizes import MIB
from kvrelay.web.drain import CLOSE_S, LINGER_S
from kvrelay.web.exchange import Report, log_exchange
from kvrelay.web.guards import WRONG_KEY, bears_key
from kvrelay.web.listener import Listener, max_connections, raise_file_limit

MAX_MESSAGE_BYTES = 16 * MIB
_TICK_S = 0.1
_OPTIONS = {
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    "grpc.so_reuseport": 0,  # or a second server could listen on the port too, and take half the clients
    "grpc.keepalive_time_ms": 60_000,  # ends the calls of a client that has vanished
    # Gateways ping idle connections far more often than gRPC allows by default.
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.min_ping_interval_without_data_ms": 1000,
}

_OPEN_METHODS = ("/trtllm.TrtllmService/HealthCheck", *health.METHODS)

AddServices = Callable[[Served, grpc.aio.Server], None]


class GrpcServer:
    def __init__(
        self,
        add_services: AddServices,
        frontend: Frontend,
        settings: Settings,
        model_name: str,
        api_key: str | None,
        reports: Sequence[Report],
    ) -> None:
        frontend.adapters.watch(partial(frontend.metrics.name_models, model_name))
        self._add_services = add_services
        self._served_at = partial(Served, frontend, settings, model_name, reports=[log_exchange, *reports])
        self._interceptors = [RequireApiKey(api_key)] if api_key else []
        self._max_calls = max_connections(settings)
        raise_file_limit()

    def serve_until_stopped(self, listener: Listener, announce: Callable[[], None]) -> str | None:
        """Returns why the engine died, if it did."""
        served = self._served_at(listener.address)
        handle_stop_signals(served.drain.on_signal)
        return asyncio.run(self._serve(served, listener, announce))

    async def _serve(self, served: Served, listener: Listener, announce: Callable[[], None]) -> str | None:
        server = await self._start(served, listener)
        try:
            announce()
            return await _wait_for_end(served)
        finally:
            await server.stop(CLOSE_S)

    async def _start(self, served: Served, listener: Listener) -> grpc.aio.Server:
        server = grpc.aio.server(
            interceptors=self._interceptors, options=list(_OPTIONS.items()), maximum_concurrent_rpcs=self._max_calls
        )
        self._add_services(served, server)
        add_HealthServicer_to_server(health.Health(served), server)
        listener.close()  # gRPC cannot take over a socket, and binds its own
        try:
            server.add_insecure_port(listener.address)
        except RuntimeError:
            raise ConfigError(f"cannot listen on {listener.address}: it was taken while the model loaded") from None
        await server.start()
        return server


async def _wait_for_end(served: Served) -> str | None:
    while not served.drain.poll():
        if (failure := served.frontend.engine.stop_reason) and not served.drain.is_stopping:
            await asyncio.sleep(LINGER_S)
            return failure
        await asyncio.sleep(_TICK_S)
    return None


class RequireApiKey(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    """Guards every method but the health checks. The key comes as `authorization: Bearer KEY` in a call's metadata."""

    def __init__(self, api_key: str) -> None:
        self._api_key = api_key
        # As a stream, so that the refusal does not wait for the request to be read.
        self._refusal = grpc.stream_stream_rpc_method_handler(_refuse)

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[grpc.RpcMethodHandler]],
        details: grpc.HandlerCallDetails,
    ) -> grpc.RpcMethodHandler:
        authorization = os.fsencode(dict(details.invocation_metadata).get("authorization", ""))
        may_pass = details.method in _OPEN_METHODS or bears_key(authorization, self._api_key)
        return await continuation(details) if may_pass else self._refusal


async def _refuse(requests: object, context: grpc.aio.ServicerContext) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, WRONG_KEY)
