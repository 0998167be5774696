"""Serves a request for a response, and for its count of input tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import msgspec
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from kvrelay.frontend.frontend import CacheOptions, Extras, Frontend, Job
from kvrelay.server.conversation import Conversation
from kvrelay.server.fields import JsonObject
from kvrelay.server.preparing import Preparer
from kvrelay.server.responses.body import ResponsesBody
from kvrelay.server.responses.history import encoded, whole_input
from kvrelay.server.responses.items import Item
from kvrelay.server.responses.reply import ResponseReply
from kvrelay.server.responses.store import ResponseStore, Stored
from kvrelay.server.responses.truncation import truncated
from kvrelay.server.turns import count_tokens, renaming_fields, serve_turn, turn_job
from kvrelay.web.apis import RESPONSES
from kvrelay.web.request import body_limit, read_body
from kvrelay.web.responder import Responder, Writer
from kvrelay.web.response_ids import ResponseId

Found = Mapping[str, Sequence[bytes]]


class Responses:
    def __init__(self, preparer: Preparer, store: ResponseStore) -> None:
        self._preparer, self._store = preparer, store
        self._frontend = preparer.frontend
        self._max_bytes = body_limit(self._frontend.prompts.reads_images)

    async def create(self, request: Request) -> Response:
        """The assistant's next turn, as OpenAI's Responses API gives it."""
        body = await read_body(request, ResponsesBody, self._max_bytes)
        return Responder(partial(self._respond, body, request.headers))

    async def count(self, request: Request) -> Response:
        """How many tokens the prompt of this request has."""
        body = await read_body(request, ResponsesBody, self._max_bytes)
        found = self._find(body, request.headers)
        with renaming_fields(body.field_names()):
            count = await self._preparer.prepare(body, request.headers, partial(_count, body, found))
        return JSONResponse({"object": "response.input_tokens", "input_tokens": count})

    async def _respond(self, body: ResponsesBody, headers: Headers, writer: Writer) -> None:
        model, response_id = self._preparer.model.require(body.model), self._store.new_id(body.previous_response_id)
        with renaming_fields(body.field_names()):
            make = partial(_job, body, self._find(body, headers), response_id)
            job, inputs = await self._preparer.prepare(body, headers, make)
            is_stored = body.store and self._store.max_bytes and not job.extras.hands_off
            store = partial(self._keep, job.cache.cache_salt, inputs) if is_stored else None
            reply = partial(ResponseReply, response_id, model, body, self._frontend.tokenizer, store)
            api = RESPONSES if body.stream else None
            await serve_turn(self._frontend, job, reply, writer, stream_as=api, only_prompt=body.only_prompt)

    def _find(self, body: ResponsesBody, headers: Headers) -> Found:
        ids = (each for each in body.stored_ids() if each not in body.stored_items)
        return self._store.items(body.cache_options(headers).cache_salt, ids, self._max_bytes)

    def _keep(self, salt: str | None, inputs: tuple[bytes, ...], response: JsonObject) -> bool:
        outputs = {item["id"]: msgspec.json.encode(item) for item in response["output"]}
        return self._store.put(salt, response["id"], Stored(msgspec.json.encode(response), inputs, outputs))


def _job(
    body: ResponsesBody, found: Found, response_id: ResponseId, frontend: Frontend, cache: CacheOptions, extras: Extras
) -> tuple[Job, tuple[bytes, ...]]:
    """With the input as it is to be stored."""
    params, items = body.params(), whole_input(body, found)
    if body.previous_response_id and not cache.conversation_id:
        cache = replace(cache, conversation_id=response_id.chain)
    job = turn_job(_conversation(body, items, frontend), params, frontend, cache, extras)
    return job, encoded(items, response_id) if body.store else ()


def _count(body: ResponsesBody, found: Found, frontend: Frontend, cache: CacheOptions, extras: Extras) -> int:
    return count_tokens(_conversation(body, whole_input(body, found), frontend), frontend)


def _conversation(body: ResponsesBody, items: Sequence[Item], frontend: Frontend) -> Conversation:
    conversation = body.conversation(items)
    return truncated(conversation, body.max_output_tokens, frontend) if body.truncation == "auto" else conversation
