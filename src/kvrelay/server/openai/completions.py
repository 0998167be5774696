"""Serves one completion or chat request, from its body to its last chunk."""

import asyncio
from contextlib import closing
from functools import partial

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response

from kvrelay.errors import KvRelayError, RequestError
from kvrelay.frontend.generation import Delta
from kvrelay.server.delta_stream import MergedStream
from kvrelay.server.fields import JsonObject
from kvrelay.server.openai.body import CompletionBody
from kvrelay.server.openai.chat_body import ChatBody
from kvrelay.server.openai.jobs import chat_jobs, completion_jobs
from kvrelay.server.openai.replies import Reply
from kvrelay.server.preparing import Preparer
from kvrelay.web.apis import COMPLETIONS
from kvrelay.web.request import body_limit, read_body
from kvrelay.web.responder import Responder, Writer

Body = CompletionBody | ChatBody

QUICK_TOKENS = 256
"""Formatting more than this many tokens at once is done on a thread, or every other stream would stall."""


class Completions:
    def __init__(self, preparer: Preparer) -> None:
        self._preparer = preparer
        self._frontend = preparer.frontend

    async def complete(self, request: Request) -> Response:
        """Continues one prompt or several, as OpenAI's completions do."""
        return Responder(partial(self._respond, await read_body(request, CompletionBody), request.headers))

    async def chat(self, request: Request) -> Response:
        """The assistant's next turn, as OpenAI's chat completions give it."""
        body = await read_body(request, ChatBody, body_limit(self._frontend.prompts.reads_images))
        return Responder(partial(self._respond, body, request.headers))

    async def _respond(self, body: Body, headers: Headers, writer: Writer) -> None:
        model = self._preparer.model.require(body.model)
        make = partial(chat_jobs, body) if isinstance(body, ChatBody) else partial(completion_jobs, body)
        try:
            jobs = await self._preparer.prepare(body, headers, make)
            with closing(MergedStream(self._frontend)) as deltas:
                for choices in jobs.by_prompt:
                    deltas.submit(choices, first_leads=choices[0].params.prompt_logprobs is not None)
                reply = Reply(model, body, jobs, deltas.generations, self._frontend.tokenizer)
                if body.stream:
                    await _stream(deltas, reply, writer, body.stream_options.include_usage)
                else:
                    await writer.json(await _whole(deltas, reply))
        except RequestError as error:
            error.field = body.name_of(error.field)
            raise


async def _whole(deltas: MergedStream, reply: Reply) -> JsonObject:
    by_choice: dict[int, list[Delta]] = {}
    async for index, delta in deltas:
        by_choice.setdefault(index, []).append(delta)
    size = sum(each.num_tokens + len(each.prompt_logprobs or ()) for each in deltas.generations.values())
    return reply.whole(by_choice) if size <= QUICK_TOKENS else await asyncio.to_thread(reply.whole, by_choice)


async def _stream(deltas: MergedStream, reply: Reply, writer: Writer, include_usage: bool) -> None:
    async def send(index: int, delta: Delta) -> None:
        generation = deltas.generations[index]
        is_quick = generation.num_tokens > 1 or len(generation.prompt_logprobs or ()) <= QUICK_TOKENS
        chunk = reply.chunk(index, delta) if is_quick else await asyncio.to_thread(reply.chunk, index, delta)
        await writer.event(chunk)

    first = await anext(deltas)  # before the status line, since the engine may still refuse the request
    await writer.start_events()
    await send(*first)
    try:
        async for index, delta in deltas:
            await send(index, delta)
        if include_usage:
            await writer.event(reply.usage_chunk())
    except KvRelayError as error:
        await writer.event(COMPLETIONS.error_body(error))
    await writer.end_events()
