"""The `Inference` service. Its method's name is the protocol's."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from grpc import StatusCode
from grpc.aio import ServicerContext
from openengine.v1 import generation_pb2 as pb

from kvrelay.errors import EngineError, KvRelayError, RequestError
from kvrelay.frontend.frontend import Job
from kvrelay.server.delta_stream import MergedStream
from kvrelay.server.grpc.aborts import AbortedError, Aborts, OpenCall
from kvrelay.server.grpc.calls import StatusError, errors_as_status, reporting, write
from kvrelay.server.grpc.fields import MAX_ID_CHARS
from kvrelay.server.grpc.openengine.replies import Replies, engine_error
from kvrelay.server.grpc.openengine.request import FIELD_NAMES, RequestReader, check_metadata, may_be_slow
from kvrelay.server.grpc.served import Served
from kvrelay.server.preparing import SLOW_WORK_THREADS

_MAX_FINISHED_IDS = 16384


class Inference:
    def __init__(self, served: Served) -> None:
        self._served, self._reader = served, RequestReader(served)
        self._slow_work = ThreadPoolExecutor(SLOW_WORK_THREADS, "kvrelay-prepare")
        self.aborts = Aborts()
        self.finished_ids: OrderedDict[str, None] = OrderedDict()
        """The latest, so that an abort that comes too late can be told from one that names no request."""

    async def Generate(self, request: pb.GenerateRequest, context: ServicerContext) -> None:
        served = self._served
        async with errors_as_status(context, FIELD_NAMES):
            with (
                reporting(request.request_id, context, served.reports),
                served.drain.admit(),
                self._open(request.request_id) as call,
                closing(MergedStream(served.frontend)) as deltas,
            ):
                check_metadata(context.invocation_metadata())
                call.on_abort = deltas.close
                async for responses in self._respond(request, call, deltas):
                    for response in responses:  # an abort lets a write end, since more must follow it
                        await write(context, response)

    @contextmanager
    def _open(self, request_id: str) -> Iterator[OpenCall]:
        if not 0 < len(request_id) <= MAX_ID_CHARS:
            raise RequestError("request_id", f"it must have 1 to {MAX_ID_CHARS} characters")
        if request_id in self.aborts:
            raise StatusError(StatusCode.ALREADY_EXISTS, "request_id: an open request has this id")
        self.finished_ids.pop(request_id, None)
        try:
            with self.aborts.watch(request_id) as call:
                yield call
        finally:
            self.finished_ids[request_id] = None
            if len(self.finished_ids) > _MAX_FINISHED_IDS:
                self.finished_ids.popitem(last=False)

    async def _respond(
        self, request: pb.GenerateRequest, call: OpenCall, deltas: MergedStream
    ) -> AsyncIterator[list[pb.GenerateResponse]]:
        """Raises for a request that is refused. One that was accepted ends with an event, whatever happens."""
        replies = Replies(request, deltas.generations, self._served.frontend.tokenizer)
        try:
            async with call.abortable():
                deltas.submit(await self._read(request), first_leads=True)
            while True:
                async with call.abortable():
                    if (output := await anext(deltas, None)) is None:
                        return
                yield replies.add(*output)
        except AbortedError:
            yield replies.cancelled()
        except KvRelayError as error:
            # The engine too validates and admits, and its refusal comes in place of the first token.
            if not (replies.has_begun or (deltas.generations and isinstance(error, EngineError))):
                raise
            yield replies.failed(engine_error(error, is_stopping=self._served.drain.is_stopping))

    async def _read(self, request: pb.GenerateRequest) -> list[Job]:
        if not may_be_slow(request):
            return self._reader.jobs(request)
        return await asyncio.get_running_loop().run_in_executor(self._slow_work, self._reader.jobs, request)
