"""The `Control` service. Its methods' names are the protocol's."""

import uuid
from collections.abc import Iterable

import grpc
from grpc import StatusCode
from grpc.aio import ServicerContext
from openengine.v1 import kv_pb2, lifecycle_pb2, lora_pb2, model_pb2, server_pb2
from openengine.v1.openengine_pb2_grpc import add_ControlServicer_to_server, add_InferenceServicer_to_server

from kvrelay.errors import EngineError, RequestError
from kvrelay.server.grpc.calls import StatusError, errors_as_status, write
from kvrelay.server.grpc.openengine import adapters, events, info
from kvrelay.server.grpc.openengine.health import health
from kvrelay.server.grpc.openengine.inference import Inference
from kvrelay.server.grpc.openengine.replies import engine_error
from kvrelay.server.grpc.openengine.request import check_model
from kvrelay.server.grpc.openengine.sessions import ticket_of
from kvrelay.server.grpc.served import Served
from kvrelay.server.grpc.subscription import EVENTS_ARE_OFF, subscribe
from kvrelay.web.drain import STOP_REASON

_SESSION_FIELDS = {"disaggregated_params": "kv_session", "kv.session": "kv_session"}


def add_services(served: Served, server: grpc.aio.Server) -> None:
    inference = Inference(served)
    add_InferenceServicer_to_server(inference, server)
    add_ControlServicer_to_server(Control(served, inference), server)


class Control:
    def __init__(self, served: Served, inference: Inference) -> None:
        self._served, self._inference = served, inference
        self._instance_id = uuid.uuid4().hex

    async def GetServerInfo(self, request: object, context: ServicerContext) -> server_pb2.ServerInfo:
        return info.server_info(self._served, self._instance_id)

    async def GetModelInfo(
        self, request: model_pb2.GetModelInfoRequest, context: ServicerContext
    ) -> model_pb2.ModelInfo:
        async with errors_as_status(context):
            check_model(self._served, request.model)
        return info.model_info(self._served)

    async def GetLoad(self, request: server_pb2.GetLoadRequest, context: ServicerContext) -> server_pb2.LoadInfo:
        return info.load_info(self._served, self._instance_id, per_rank=request.include_per_rank)

    async def Health(
        self, request: lifecycle_pb2.HealthRequest, context: ServicerContext
    ) -> lifecycle_pb2.HealthResponse:
        async with errors_as_status(context):
            check_model(self._served, request.model)
        return await health(self._served, request)

    async def Abort(self, request: lifecycle_pb2.AbortRequest, context: ServicerContext) -> lifecycle_pb2.AbortResponse:
        async with errors_as_status(context, _SESSION_FIELDS):
            was_open = self._abort(request)
        return lifecycle_pb2.AbortResponse(status=f"ABORT_STATUS_{'ABORTED' if was_open else 'ALREADY_FINISHED'}")

    async def LoadLora(self, request: lora_pb2.LoadLoraRequest, context: ServicerContext) -> lora_pb2.LoadLoraResponse:
        async with errors_as_status(context, adapters.FIELD_NAMES):
            return await adapters.load(self._served, request.adapter)

    async def UnloadLora(
        self, request: lora_pb2.UnloadLoraRequest, context: ServicerContext
    ) -> lora_pb2.UnloadLoraResponse:
        async with errors_as_status(context):
            return await adapters.unload(self._served, request.lora_name)

    async def ListLoras(self, request: object, context: ServicerContext) -> lora_pb2.ListLorasResponse:
        loaded = self._served.frontend.adapters.current.values()
        return lora_pb2.ListLorasResponse(adapters=map(adapters.describe, loaded))

    async def GetKvEventSources(
        self, request: kv_pb2.GetKvEventSourcesRequest, context: ServicerContext
    ) -> kv_pb2.GetKvEventSourcesResponse:
        async with errors_as_status(context):
            _check_ranks(request.data_parallel_ranks)
        sources = events.sources(self._served) if self._served.frontend.events else ()
        return kv_pb2.GetKvEventSourcesResponse(sources=sources)

    async def SubscribeKvEvents(self, request: kv_pb2.SubscribeKvEventsRequest, context: ServicerContext) -> None:
        served, first = self._served, None if request.include_snapshot else request.start_sequence_number
        async with errors_as_status(context):
            _check_ranks(request.data_parallel_ranks)
            if served.frontend.events is None:
                raise StatusError(StatusCode.UNIMPLEMENTED, EVENTS_ARE_OFF)
            async for batch, _ in subscribe(served.frontend.events, first, served.is_down):
                await write(context, kv_pb2.SubscribeKvEventsResponse(batch=events.batch_message(batch)))
            reason = EngineError(served.frontend.engine.stop_reason or STOP_REASON)
            error = engine_error(reason, is_stopping=served.drain.is_stopping)
            await write(context, kv_pb2.SubscribeKvEventsResponse(error=error))

    def _abort(self, request: lifecycle_pb2.AbortRequest) -> bool:
        """Whether there was something to end. Of a session only the engine knows that, so it counts as open."""
        match request.WhichOneof("target"):
            case "all_requests":
                return self._inference.aborts.abort_all() > 0
            case "kv_session":
                self._served.frontend.engine.release_handoff(ticket_of(request.kv_session, self._served))
                return True
            case "request_id" if request.request_id in self._inference.finished_ids:
                return False
            case "request_id" if self._inference.aborts.abort(request.request_id):
                return True
            case "request_id":
                raise StatusError(StatusCode.NOT_FOUND, "request_id: no open or recent request has this id")
        raise RequestError("target", "one of request_id, kv_session and all_requests must be set")


def _check_ranks(ranks: Iterable[int]) -> None:
    if any(ranks):
        raise RequestError("data_parallel_ranks", "this server has only rank 0")
