"""Serves `/v1/messages` and `/v1/messages/count_tokens`."""

from functools import partial

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from kvrelay.frontend.frontend import CacheOptions, Extras, Frontend, Job
from kvrelay.server.messages.body import CountBody, MessagesBody
from kvrelay.server.messages.reply import MessageReply
from kvrelay.server.preparing import Preparer
from kvrelay.server.turns import count_tokens, renaming_fields, serve_turn, turn_job
from kvrelay.web.apis import MESSAGES
from kvrelay.web.request import body_limit, read_body
from kvrelay.web.responder import Responder, Writer


class Messages:
    def __init__(self, preparer: Preparer) -> None:
        self._preparer = preparer
        self._max_bytes = body_limit(preparer.frontend.prompts.reads_images)

    async def create(self, request: Request) -> Response:
        """The assistant's next turn, as Anthropic's Messages API gives it."""
        body = await read_body(request, MessagesBody, self._max_bytes)
        return Responder(partial(self._respond, body, request.headers))

    async def count(self, request: Request) -> Response:
        """How many tokens the prompt of these messages has."""
        body = await read_body(request, CountBody, self._max_bytes)
        count = await self._preparer.prepare(
            body, request.headers, lambda frontend, *_: count_tokens(body.conversation(), frontend)
        )
        return JSONResponse({"input_tokens": count})

    async def _respond(self, body: MessagesBody, headers: Headers, writer: Writer) -> None:
        reply = partial(MessageReply, self._preparer.model.require(body.model), body)
        with renaming_fields(body.field_names()):
            job = await self._preparer.prepare(body, headers, partial(_job, body))
            api = MESSAGES if body.stream else None
            await serve_turn(
                self._preparer.frontend, job, reply, writer, stream_as=api, only_prompt=not body.max_tokens
            )


def _job(body: MessagesBody, frontend: Frontend, cache: CacheOptions, extras: Extras) -> Job:
    params = body.params(can_end_thought=frontend.prompts.thought_tokens() is not None)
    return turn_job(body.conversation(), params, frontend, cache, extras)
