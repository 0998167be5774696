"""The `/cache` routes: look up, prefetch, pin, release and delete."""

import asyncio
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from typing import Annotated, ClassVar, Self

from fastapi import APIRouter
from pydantic import BaseModel, Field, model_validator
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from kvrelay.core.request import CachedTokens
from kvrelay.core.sampling import SamplingParams
from kvrelay.core.steering import Steered, Steering
from kvrelay.errors import RequestError
from kvrelay.frontend.frontend import MAX_LABEL_CHARS, CacheOptions, Extras, Frontend, Job
from kvrelay.server.conversation import MAX_MESSAGES
from kvrelay.server.delta_stream import MergedStream
from kvrelay.server.fields import GenerationFields, JsonObject, TokenIds, or_else
from kvrelay.server.openai.chat_body import ConversationFields, Message
from kvrelay.server.preparing import Preparer
from kvrelay.web.errors import UNKNOWN_CONVERSATION, HttpError
from kvrelay.web.request import body_limit, read_body
from kvrelay.web.responder import Responder, Writer

MAX_TTL_SECONDS = 7 * 86_400
ANSWER_SECONDS = 600
"""A deletion overwrites all that it deletes."""
_ONE_TOKEN = SamplingParams(max_tokens=1, temperature=0)


class PrefixBody(GenerationFields, ConversationFields):
    prompt: Annotated[str | TokenIds | None, or_else("prompt", "a string or a list of token ids")] = None
    messages: Annotated[list[Message], Field(max_length=MAX_MESSAGES, fail_fast=True)] = Field(default_factory=list)
    conversation_id: Annotated[str | None, Field(min_length=1, max_length=MAX_LABEL_CHARS)] = None
    add_special_tokens: bool = True

    may_name_none: ClassVar[bool] = False

    @model_validator(mode="after")
    def _names_one_prefix(self) -> Self:
        names = self.model_fields_set & {"prompt", "messages", "conversation_id"}
        if len(names) > 1 or not (names or self.may_name_none):
            raise RequestError("prompt", "send one of prompt, messages and conversation_id")
        for name in names:
            if not getattr(self, name):
                raise RequestError(name, f"{name} is empty")
        return self

    def job(self, frontend: Frontend, cache: CacheOptions, extras: Extras) -> Job:
        """This tokenises, so it blocks."""
        cache, extras = CacheOptions(cache.cache_salt, self.conversation_id), Extras(adapter=extras.adapter)
        if self.messages:
            chat = frontend.prompts.encode_chat(self.conversation().chat(frontend.tokenizer.dialect))
            return Job(chat.token_ids, _ONE_TOKEN, cache, replace(extras, images=chat.images))
        tokens = frontend.last_turn(cache, extras) if self.conversation_id else self.prompt or []
        if tokens is None:
            message = "this server remembers no such conversation without images; send its prompt or messages"
            raise HttpError(404, message, param="conversation_id", code=UNKNOWN_CONVERSATION)
        if isinstance(tokens, str):
            tokens = frontend.prompts.encode(tokens, add_special_tokens=self.add_special_tokens)
        if not tokens and self.prompt:
            raise RequestError("prompt", "the prompt has no tokens")
        return Job(tokens, _ONE_TOKEN, cache, extras)


class PrefetchBody(PrefixBody):
    compute: bool = False


class PinBody(PrefixBody):
    ttl_seconds: Annotated[float, Field(gt=0, le=MAX_TTL_SECONDS)]


class DeleteBody(PrefixBody):
    may_name_none = True

    @model_validator(mode="before")
    @classmethod
    def _means_a_whole_salt(cls, data: object) -> object:
        """A prompt that is null or misspelt must not widen a deletion to its whole salt."""
        if isinstance(data, dict) and not any(map(data.get, ("prompt", "messages", "conversation_id"))):
            for name in data.keys() - {"model", "cache_salt"}:
                raise RequestError(name[:100], f"a whole salt is deleted by cache_salt alone, with no {name[:100]!r}")
        return data


STEERING_BODIES: dict[str, type[BaseModel]] = {
    "/cache/lookup": PrefixBody,
    "/cache/prefetch": PrefetchBody,
    "/cache/pin": PinBody,
    "/cache/release": PrefixBody,
    "/cache/delete": DeleteBody,
}


def steering_routes(preparer: Preparer) -> APIRouter:
    routes, calls = APIRouter(), _Calls(preparer)
    for call in (calls.lookup, calls.prefetch, calls.pin, calls.release, calls.delete):
        routes.post(f"/cache/{call.__name__}")(call)
    return routes


class _Calls:
    def __init__(self, preparer: Preparer) -> None:
        self._preparer, self._frontend = preparer, preparer.frontend
        self._max_bytes = body_limit(self._frontend.prompts.reads_images)

    async def lookup(self, request: Request) -> Response:
        """How much of a prompt is cached, and where. It moves nothing."""
        job = await self._job(await read_body(request, PrefixBody, self._max_bytes), request.headers)
        return JSONResponse(_usage(job, await self._cached(job)))

    async def prefetch(self, request: Request) -> Response:
        """Loads what is stored of a prompt onto the device, and with `compute` computes the rest."""
        body = await read_body(request, PrefetchBody, self._max_bytes)
        return Responder(partial(self._prefetch, body, request.headers))

    async def pin(self, request: Request) -> Response:
        """Keeps what the pool has of a prompt there for `ttl_seconds`."""
        body = await read_body(request, PinBody, self._max_bytes)
        answer = await self._steer(await self._job(body, request.headers), Steering("pin", body.ttl_seconds))
        return JSONResponse({"pinned_tokens": answer.count})

    async def release(self, request: Request) -> Response:
        """Ends a pin."""
        job = await self._job(await read_body(request, PrefixBody, self._max_bytes), request.headers)
        return JSONResponse({"released_pages": (await self._steer(job, Steering("release"))).count})

    async def delete(self, request: Request) -> Response:
        """Removes the pages of a prompt, or of a whole salt, from this server and from the pool."""
        job = await self._job(await read_body(request, DeleteBody, self._max_bytes), request.headers)
        answer = await self._steer(job, Steering("delete"))
        return JSONResponse({"deleted_pages": answer.count, "notes": answer.notes})

    async def _prefetch(self, body: PrefetchBody, headers: Headers, writer: Writer) -> None:
        """As a request for one token, so that it queues and takes room like any other."""
        job = await self._job(body, headers)
        cached = await self._cached(job)
        if body.compute or cached.total > cached.device:
            with closing(MergedStream(self._frontend)) as deltas:
                deltas.submit([_cut(job, len(job.prompt) if body.compute else cached.total + 1)])
                await anext(deltas)
            cached = await self._cached(job)
        await writer.json(_usage(job, cached))

    async def _job(self, body: PrefixBody, headers: Headers) -> Job:
        return await self._preparer.prepare(body, headers, body.job)

    async def _cached(self, job: Job) -> CachedTokens:
        return (await self._steer(job, Steering("lookup"))).cached

    async def _steer(self, job: Job, steering: Steering) -> Steered:
        try:
            answer = await asyncio.wait_for(asyncio.wrap_future(self._frontend.steer(job, steering)), ANSWER_SECONDS)
        except TimeoutError:
            raise HttpError(504, f"the call did not end within {ANSWER_SECONDS} s, and may still take effect") from None
        if (refusal := answer.refusal) is None:
            return answer
        if refusal.kind == "invalid":
            raise RequestError(refusal.field, refusal.message)
        raise HttpError(429 if refusal.kind == "over_quota" else 503, refusal.message, code=refusal.kind)


def _cut(job: Job, end: int) -> Job:
    """Never within an image. It is no turn of its conversation."""
    images = tuple(image for image in job.extras.images if image.start < end)
    prompt = job.prompt[: max(end, images[-1].end) if images else end]
    return Job(prompt, job.params, CacheOptions(job.cache.cache_salt), replace(job.extras, images=images))


def _usage(job: Job, cached: CachedTokens) -> JsonObject:
    return {"prompt_tokens": len(job.prompt), "cached_tokens": cached.total, "cached_tokens_by_source": asdict(cached)}
