"""The service's methods. Their names are the protocol's."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing
from functools import cache, partial

from grpc import StatusCode
from grpc.aio import ServicerContext
from smg_grpc_proto.generated import trtllm_service_pb2 as pb
from smg_grpc_proto.generated.common_pb2 import SubscribeKvEventsRequest

from kvrelay.config.settings import Settings
from kvrelay.errors import KvRelayError, OverloadedError, RequestError
from kvrelay.frontend.frontend import Frontend, Job
from kvrelay.frontend.text.tokenizer import has_tokenizer
from kvrelay.server.delta_stream import MergedStream
from kvrelay.server.grpc import info
from kvrelay.server.grpc.events import subscribe
from kvrelay.server.grpc.replies import Replies
from kvrelay.server.grpc.request import FIELD_NAMES, read_jobs
from kvrelay.web.drain import STOP_REASON, Drain
from kvrelay.web.exchange import Report, exchanging
from kvrelay.web.responder import WRITE_TIMEOUT_S

MAX_DETAILS_CHARS = 600
"""A status travels percent-encoded in a header, and clients drop those over 8 KiB."""


class Service:
    def __init__(self, frontend: Frontend, settings: Settings, model_name: str, reports: Sequence[Report] = ()) -> None:
        frontend.metrics.name_models(model_name, frontend.info.adapters)
        self._reports = reports
        self._frontend = frontend
        self._model_info = info.model_info(model_name, frontend.folder, settings, frontend.info)
        self._server_info = info.server_info(settings)
        self._tokenizer_chunks = cache(partial(info.tokenizer_chunks, frontend.folder))
        self._aborts = Aborts()
        self.drain = Drain(settings.shutdown_timeout, lambda: frontend.engine.end_requests(STOP_REASON))

    async def Generate(self, request: pb.GenerateRequest, context: ServicerContext) -> None:
        async with (
            _errors_as_status(context),
            self._reporting(request, context),
            self._aborts.watch(request.request_id),
        ):
            with self.drain.admit():
                await self._generate(request, context)

    async def Abort(self, request: pb.AbortRequest, context: ServicerContext) -> pb.AbortResponse:
        found = self._aborts.abort(request.request_id)
        return pb.AbortResponse(success=found, message="aborted" if found else "no open request has this id")

    async def HealthCheck(self, request: object, context: ServicerContext) -> pb.HealthCheckResponse:
        return pb.HealthCheckResponse(status="UNAVAILABLE" if self._is_down() else "OK")

    async def GetModelInfo(self, request: object, context: ServicerContext) -> pb.GetModelInfoResponse:
        return self._model_info

    async def GetServerInfo(self, request: object, context: ServicerContext) -> pb.GetServerInfoResponse:
        return self._server_info

    async def GetTokenizer(self, request: object, context: ServicerContext) -> None:
        if not has_tokenizer(self._frontend.folder):
            await context.abort(StatusCode.NOT_FOUND, "this model has no tokenizer")
        async with _errors_as_status(context):
            for chunk in await asyncio.to_thread(self._tokenizer_chunks):
                await _write(context, chunk)

    async def Embed(self, request: object, context: ServicerContext) -> None:
        await context.abort(StatusCode.UNIMPLEMENTED, "embeddings are not supported")

    async def SubscribeKvEvents(self, request: SubscribeKvEventsRequest, context: ServicerContext) -> None:
        if (events := self._frontend.events) is None:  # on this status, gateways stop asking
            await context.abort(StatusCode.UNIMPLEMENTED, "cache events are off; kv_events_config turns them on")
            return
        async with _errors_as_status(context):
            async for batch in subscribe(events, request.start_sequence_number, self._is_down):
                await _write(context, batch)

    def _is_down(self) -> bool:
        return bool(self.drain.is_stopping or self._frontend.engine.stop_reason)

    @asynccontextmanager
    async def _reporting(self, request: pb.GenerateRequest, context: ServicerContext) -> AsyncIterator[None]:
        metadata = dict(context.invocation_metadata())
        with exchanging(request.request_id, context.peer(), metadata, self._reports) as exchange:
            exchange.method, exchange.route, exchange.status = "gRPC", "Generate", StatusCode.CANCELLED.name
            try:
                yield
            except Exception as error:
                exchange.status = (_status_of(error)[0] if isinstance(error, KvRelayError) else StatusCode.UNKNOWN).name
                raise
            exchange.status = StatusCode.OK.name

    async def _generate(self, request: pb.GenerateRequest, context: ServicerContext) -> None:
        with closing(MergedStream(self._frontend)) as deltas:
            replies = Replies(request, deltas.generations, self._frontend.tokenizer)
            deltas.submit(await self._read(request), first_leads=True)
            async for index, delta in deltas:
                for response in replies.add(index, delta):
                    await _write(context, response)

    async def _read(self, request: pb.GenerateRequest) -> list[Job]:
        read = partial(read_jobs, request, self._frontend.info, self._frontend.defaults)
        return await asyncio.to_thread(read) if request.HasField("guided_decoding") else read()


async def _write(context: ServicerContext, message: object) -> None:
    try:
        async with asyncio.timeout(WRITE_TIMEOUT_S):
            await context.write(message)
    except TimeoutError:
        raise OverloadedError(f"the client read nothing for {WRITE_TIMEOUT_S} s") from None


@asynccontextmanager
async def _errors_as_status(context: ServicerContext) -> AsyncIterator[None]:
    try:
        yield
    except KvRelayError as error:
        code, details = _status_of(error)
        await context.abort(code, details[:MAX_DETAILS_CHARS])


def _status_of(error: KvRelayError) -> tuple[StatusCode, str]:
    match error:
        case RequestError(field=field):
            return StatusCode.INVALID_ARGUMENT, f"{FIELD_NAMES.get(field, field)}: {error}"
        case OverloadedError():
            return StatusCode.RESOURCE_EXHAUSTED, str(error)
        case AbortedError():
            return StatusCode.CANCELLED, str(error)
    return StatusCode.UNAVAILABLE, str(error)


class AbortedError(KvRelayError):
    pass


class Aborts:
    """Ends calls by their request id. An abort is a deadline brought forward, so it reaches a call in any wait."""

    def __init__(self) -> None:
        self._deadlines: dict[str, set[asyncio.Timeout]] = {}
        """Clients choose the ids, and may repeat them."""

    @asynccontextmanager
    async def watch(self, request_id: str) -> AsyncIterator[None]:
        deadline = asyncio.timeout(None)
        self._deadlines.setdefault(request_id, set()).add(deadline)
        try:
            async with deadline:
                yield
        except TimeoutError:
            raise AbortedError("the request was aborted") from None
        finally:
            self._deadlines[request_id].remove(deadline)
            if not self._deadlines[request_id]:
                del self._deadlines[request_id]

    def abort(self, request_id: str) -> bool:
        """Whether any call has this id. Calls that came with none cannot be named."""
        deadlines = self._deadlines.get(request_id, set()) if request_id else set()
        for deadline in deadlines:
            if not deadline.expired():
                deadline.reschedule(0)
        return bool(deadlines)
