"""The service's methods. Their names are the protocol's."""

import asyncio
from contextlib import closing
from functools import cache, partial

import grpc
from grpc import StatusCode
from grpc.aio import ServicerContext
from smg_grpc_proto.generated import trtllm_service_pb2 as pb
from smg_grpc_proto.generated.common_pb2 import SubscribeKvEventsRequest
from smg_grpc_proto.generated.trtllm_service_pb2_grpc import add_TrtllmServiceServicer_to_server

from kvrelay.frontend.frontend import Job
from kvrelay.frontend.text.tokenizer import has_tokenizer
from kvrelay.server.delta_stream import MergedStream
from kvrelay.server.grpc.aborts import Aborts
from kvrelay.server.grpc.calls import errors_as_status, reporting, write
from kvrelay.server.grpc.served import Served
from kvrelay.server.grpc.smg import info
from kvrelay.server.grpc.smg.events import batch_message
from kvrelay.server.grpc.smg.replies import Replies
from kvrelay.server.grpc.smg.request import FIELD_NAMES, read_jobs
from kvrelay.server.grpc.subscription import EVENTS_ARE_OFF, subscribe


def add_services(served: Served, server: grpc.aio.Server) -> None:
    add_TrtllmServiceServicer_to_server(Service(served), server)


class Service:
    def __init__(self, served: Served) -> None:
        self._served, self._frontend = served, served.frontend
        self._model_info = info.model_info(
            served.model_name, self._frontend.folder, served.settings, self._frontend.info
        )
        self._server_info = info.server_info(served.settings)
        self._tokenizer_chunks = cache(partial(info.tokenizer_chunks, self._frontend.folder))
        self._aborts = Aborts()

    async def Generate(self, request: pb.GenerateRequest, context: ServicerContext) -> None:
        async with errors_as_status(context, FIELD_NAMES):
            with (
                reporting(request.request_id, context, self._served.reports),
                self._served.drain.admit(),
                self._aborts.watch(request.request_id) as call,
            ):
                async with call.abortable():
                    await self._generate(request, context)

    async def Abort(self, request: pb.AbortRequest, context: ServicerContext) -> pb.AbortResponse:
        found = self._aborts.abort(request.request_id)
        return pb.AbortResponse(success=found, message="aborted" if found else "no open request has this id")

    async def HealthCheck(self, request: object, context: ServicerContext) -> pb.HealthCheckResponse:
        return pb.HealthCheckResponse(status="UNAVAILABLE" if self._served.is_down() else "OK")

    async def GetModelInfo(self, request: object, context: ServicerContext) -> pb.GetModelInfoResponse:
        return self._model_info

    async def GetServerInfo(self, request: object, context: ServicerContext) -> pb.GetServerInfoResponse:
        return self._server_info

    async def GetTokenizer(self, request: object, context: ServicerContext) -> None:
        if not has_tokenizer(self._frontend.folder):
            await context.abort(StatusCode.NOT_FOUND, "this model has no tokenizer")
        async with errors_as_status(context):
            for chunk in await asyncio.to_thread(self._tokenizer_chunks):
                await write(context, chunk)

    async def Embed(self, request: object, context: ServicerContext) -> None:
        await context.abort(StatusCode.UNIMPLEMENTED, "embeddings are not supported")

    async def SubscribeKvEvents(self, request: SubscribeKvEventsRequest, context: ServicerContext) -> None:
        if (events := self._frontend.events) is None:  # on this status, gateways stop asking
            await context.abort(StatusCode.UNIMPLEMENTED, EVENTS_ARE_OFF)
            return
        async with errors_as_status(context):
            async for batch, chunk in subscribe(events, request.start_sequence_number or None, self._served.is_down):
                await write(context, batch_message(batch, chunk))

    async def _generate(self, request: pb.GenerateRequest, context: ServicerContext) -> None:
        with closing(MergedStream(self._frontend)) as deltas:
            replies = Replies(request, deltas.generations, self._frontend.tokenizer)
            deltas.submit(await self._read(request), first_leads=True)
            async for index, delta in deltas:
                for response in replies.add(index, delta):
                    await write(context, response)

    async def _read(self, request: pb.GenerateRequest) -> list[Job]:
        read = partial(read_jobs, request, self._frontend.info, self._frontend.defaults)
        return await asyncio.to_thread(read) if request.HasField("guided_decoding") else read()
