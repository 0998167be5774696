"""Serves gRPC, behind the API key, until a signal comes or the engine dies."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Sequence

import grpc
from smg_grpc_proto.generated.trtllm_service_pb2_grpc import add_TrtllmServiceServicer_to_server

from kvrelay.config.settings import Settings
from kvrelay.errors import ConfigError
from kvrelay.frontend.frontend import Frontend
from kvrelay.server.grpc.service import Service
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

_HEALTH = "/trtllm.TrtllmService/HealthCheck"


class GrpcServer:
    def __init__(
        self, frontend: Frontend, settings: Settings, model_name: str, api_key: str | None, reports: Sequence[Report]
    ) -> None:
        self._engine = frontend.engine
        self._service = Service(frontend, settings, model_name, [log_exchange, *reports])
        self._interceptors = [RequireApiKey(api_key)] if api_key else []
        self._max_calls = max_connections(settings)
        raise_file_limit()

    def serve_until_stopped(self, listener: Listener, announce: Callable[[], None]) -> str | None:
        """Returns why the engine died, if it did."""
        handle_stop_signals(self._service.drain.on_signal)
        return asyncio.run(self._serve(listener, announce))

    async def _serve(self, listener: Listener, announce: Callable[[], None]) -> str | None:
        server = await self._start(listener)
        try:
            announce()
            return await self._wait_for_end()
        finally:
            await server.stop(CLOSE_S)

    async def _start(self, listener: Listener) -> grpc.aio.Server:
        server = grpc.aio.server(
            interceptors=self._interceptors, options=list(_OPTIONS.items()), maximum_concurrent_rpcs=self._max_calls
        )
        add_TrtllmServiceServicer_to_server(self._service, server)
        listener.close()  # gRPC cannot take over a socket, and binds its own
        try:
            server.add_insecure_port(listener.address)
        except RuntimeError:
            raise ConfigError(f"cannot listen on {listener.address}: it was taken while the model loaded") from None
        await server.start()
        return server

    async def _wait_for_end(self) -> str | None:
        drain = self._service.drain
        while not drain.poll():
            if (failure := self._engine.stop_reason) and not drain.is_stopping:
                await asyncio.sleep(LINGER_S)
                return failure
            await asyncio.sleep(_TICK_S)
        return None


class RequireApiKey(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    """Guards every method but the health check. The key comes as `authorization: Bearer KEY` in a call's metadata."""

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
        may_pass = details.method == _HEALTH or bears_key(authorization, self._api_key)
        return await continuation(details) if may_pass else self._refusal


async def _refuse(requests: object, context: grpc.aio.ServicerContext) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, WRONG_KEY)
