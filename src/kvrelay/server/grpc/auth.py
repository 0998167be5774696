"""The API key, as `authorization: Bearer KEY` in a call's metadata."""

import hmac
import os
from collections.abc import Awaitable, Callable

import grpc

_HEALTH = "/trtllm.TrtllmService/HealthCheck"


class RequireApiKey(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    """Guards every method but the health check."""

    def __init__(self, api_key: str) -> None:
        self._key = os.fsencode(api_key)
        # As a stream, so that the refusal does not wait for the request to be read.
        self._refusal = grpc.stream_stream_rpc_method_handler(_refuse)

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[grpc.RpcMethodHandler]],
        details: grpc.HandlerCallDetails,
    ) -> grpc.RpcMethodHandler:
        return await continuation(details) if details.method == _HEALTH or self._has_key(details) else self._refusal

    def _has_key(self, details: grpc.HandlerCallDetails) -> bool:
        scheme, _, key = dict(details.invocation_metadata).get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(os.fsencode(key.strip()), self._key)


async def _refuse(requests: object, context: grpc.aio.ServicerContext) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the API key is missing or wrong")
