"""The service's methods. Their names are the protocol's."""

import asyncio
from contextlib import closing
from functools import cache, partial

from grpc import StatusCode
from grpc.aio import ServicerContext
from smg_grpc_proto.generated import trtllm_service_pb2 as pb

from kvrelay.config.settings import Settings
from kvrelay.errors import KvRelayError, OverloadedError, RequestError
from kvrelay.llm.frontend import Frontend
from kvrelay.model.files import resolve_model
from kvrelay.server.delta_stream import MergedStream
from kvrelay.server.grpc import info
from kvrelay.server.grpc.aborts import AbortedError, Aborts
from kvrelay.server.grpc.job import FIELD_NAMES, Job, read_job
from kvrelay.server.grpc.replies import Replies

MAX_DETAILS_CHARS = 600
"""A status travels percent-encoded in a header, and clients drop those over 8 KiB."""


class Service:
    def __init__(self, frontend: Frontend, settings: Settings, model_name: str) -> None:
        self._frontend = frontend
        self._folder = resolve_model(settings.model, weights=False)
        self._model_info = info.model_info(model_name, self._folder, settings, frontend.info)
        self._server_info = info.server_info(settings)
        self._tokenizer_chunks = cache(partial(info.tokenizer_chunks, self._folder))
        self._aborts = Aborts()

    async def Generate(self, request: pb.GenerateRequest, context: ServicerContext) -> None:
        try:
            async with self._aborts.watch(request.request_id):
                await self._generate(request, context)
        except KvRelayError as error:
            code, details = _status_of(error)
            await context.abort(code, details[:MAX_DETAILS_CHARS])

    async def Abort(self, request: pb.AbortRequest, context: ServicerContext) -> pb.AbortResponse:
        found = self._aborts.abort(request.request_id)
        return pb.AbortResponse(success=found, message="aborted" if found else "no open request has this id")

    async def HealthCheck(self, request: object, context: ServicerContext) -> pb.HealthCheckResponse:
        return pb.HealthCheckResponse(status="UNAVAILABLE" if self._frontend.engine.stop_reason else "OK")

    async def GetModelInfo(self, request: object, context: ServicerContext) -> pb.GetModelInfoResponse:
        return self._model_info

    async def GetServerInfo(self, request: object, context: ServicerContext) -> pb.GetServerInfoResponse:
        return self._server_info

    async def GetTokenizer(self, request: object, context: ServicerContext) -> None:
        if not info.has_tokenizer(self._folder):
            await context.abort(StatusCode.NOT_FOUND, "this model has no tokenizer")
        for chunk in await asyncio.to_thread(self._tokenizer_chunks):
            await context.write(chunk)

    async def Embed(self, request: object, context: ServicerContext) -> None:
        await context.abort(StatusCode.UNIMPLEMENTED, "embeddings are not supported")

    async def SubscribeKvEvents(self, request: object, context: ServicerContext) -> None:
        await context.abort(StatusCode.UNIMPLEMENTED, "cache events are not supported")

    async def _generate(self, request: pb.GenerateRequest, context: ServicerContext) -> None:
        with closing(MergedStream(self._frontend)) as deltas:
            replies = Replies(request, deltas.generations, self._frontend.tokenizer)
            job = await self._read(request)
            deltas.submit(job.prompt, job.params, job.cache, job.extras)
            async for index, delta in deltas:
                # The others start after the first one's first token, and so find the prompt in the cache.
                for later in range(len(deltas.generations), job.num_sequences):
                    deltas.submit(job.prompt, job.params_of_later(later), job.cache, job.extras)
                for response in replies.add(index, delta):
                    await context.write(response)

    async def _read(self, request: pb.GenerateRequest) -> Job:
        if request.HasField("guided_decoding"):
            return await asyncio.to_thread(read_job, request, self._frontend.info)
        return read_job(request, self._frontend.info)


def _status_of(error: KvRelayError) -> tuple[StatusCode, str]:
    match error:
        case RequestError(field=field):
            return StatusCode.INVALID_ARGUMENT, f"{FIELD_NAMES.get(field, field)}: {error}"
        case OverloadedError():
            return StatusCode.RESOURCE_EXHAUSTED, str(error)
        case AbortedError():
            return StatusCode.CANCELLED, str(error)
    return StatusCode.UNAVAILABLE, str(error)
