"""gRPC's own health service, which Kubernetes can probe. The names of what it checks are TensorRT-LLM's."""

import asyncio

from grpc import StatusCode
from grpc.aio import ServicerContext
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthServicer

from kvrelay.server.grpc.calls import errors_as_status, write
from kvrelay.server.grpc.served import Served

METHODS = ("/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch")
_SERVICES = ("", "inference", "liveness")
_POLL_S = 0.1


class Health(HealthServicer):  # type: ignore[misc]
    def __init__(self, served: Served) -> None:
        self._served = served

    async def Check(self, request: HealthCheckRequest, context: ServicerContext) -> HealthCheckResponse:
        if request.service not in _SERVICES:
            await context.abort(StatusCode.NOT_FOUND, "the service must be inference, liveness or empty")
        return self._status(request.service)

    async def Watch(self, request: HealthCheckRequest, context: ServicerContext) -> None:
        """A server that is down does not come back, so the stream ends there."""
        async with errors_as_status(context):
            await write(context, first := self._status(request.service))
            while not self._served.is_down():
                await asyncio.sleep(_POLL_S)
            if (last := self._status(request.service)) != first:
                await write(context, last)

    def _status(self, service: str) -> HealthCheckResponse:
        if service not in _SERVICES:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        is_left_to_drain = service == "liveness" and self._served.drain.is_stopping
        return HealthCheckResponse(
            status="SERVING" if is_left_to_drain or not self._served.is_down() else "NOT_SERVING"
        )
