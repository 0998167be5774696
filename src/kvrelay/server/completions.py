"""Serves one completion or chat request, from its body to its last chunk."""

import asyncio
from contextlib import closing
from functools import partial

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response

from kvrelay.errors import KvRelayError, RequestError
from kvrelay.llm.frontend import Extras, Frontend
from kvrelay.server.body import read_body
from kvrelay.server.cache_options import cache_options
from kvrelay.server.delta_stream import DeltaStream
from kvrelay.server.errors import error_body
from kvrelay.server.models import ServedModel
from kvrelay.server.replies import ChatReply, CompletionReply, Reply
from kvrelay.server.responder import Responder, Writer
from kvrelay.server.schemas import ChatBody, CompletionBody


class Completions:
    def __init__(self, frontend: Frontend, model: ServedModel) -> None:
        self._frontend = frontend
        self._model = model

    async def complete(self, request: Request) -> Response:
        body = await read_body(request, CompletionBody)
        reply = CompletionReply(self._model.require(body.model), body, self._frontend.tokenizer)
        return Responder(partial(self._respond, body, request.headers, reply))

    async def chat(self, request: Request) -> Response:
        body = await read_body(request, ChatBody)
        reply = ChatReply(self._model.require(body.model), body, self._frontend.tokenizer)
        return Responder(partial(self._respond, body, request.headers, reply))

    async def _respond(self, body: CompletionBody | ChatBody, headers: Headers, reply: Reply, writer: Writer) -> None:
        try:
            params, cache = body.sampling_params(), cache_options(body, headers)
            with closing(
                DeltaStream(self._frontend, await self._prompt(body), params, cache, self._extras(body))
            ) as deltas:
                if body.stream:
                    await _stream(deltas, reply, writer, body.stream_options.include_usage)
                else:
                    await writer.json(reply.whole([delta async for delta in deltas], deltas.generation))
        except RequestError as error:
            raise RequestError(body.name_of(error.field), str(error)) from None

    def _extras(self, body: CompletionBody | ChatBody) -> Extras:
        handoff = body.disaggregated_params
        return Extras(
            adapter=self._model.adapter(body.model),
            hands_off=handoff.request_type == "context_only",
            ticket=handoff.ticket() if handoff.request_type == "generation_only" else None,
        )

    async def _prompt(self, body: CompletionBody | ChatBody) -> list[int]:
        if isinstance(body, ChatBody):
            messages = [message.for_template() for message in body.messages]
            return await asyncio.to_thread(self._frontend.encode_chat, messages, body.chat_template_kwargs)
        if isinstance(body.prompt, str):
            return await asyncio.to_thread(self._frontend.encode, body.prompt)
        return body.prompt


async def _stream(deltas: DeltaStream, reply: Reply, writer: Writer, include_usage: bool) -> None:
    first = await anext(deltas)  # before the status line, since the engine may still refuse the request
    await writer.start_events()
    await writer.event(reply.chunk(first, deltas.generation))
    try:
        async for delta in deltas:
            await writer.event(reply.chunk(delta, deltas.generation))
        if include_usage:
            await writer.event(reply.usage_chunk(deltas.generation))
    except KvRelayError as error:
        await writer.event(error_body(error))
    await writer.end_events()
