"""Serves one turn of a conversation, for the APIs whose replies are streams of named events."""

from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from pydantic import Field, model_validator

from kvrelay.core.sampling import SamplingParams
from kvrelay.errors import KvRelayError, RequestError
from kvrelay.frontend.frontend import CacheOptions, Extras, Frontend, Job
from kvrelay.frontend.generation import Delta, Generation
from kvrelay.server.breakpoints import newly_kept, with_breakpoints
from kvrelay.server.conversation import Conversation, chat_job
from kvrelay.server.delta_stream import MergedStream
from kvrelay.server.events import End, Event, events_of
from kvrelay.server.extensions import UNSUPPORTED_EXTENSIONS, SamplingFields
from kvrelay.server.fields import GenerationFields, JsonObject, Refusals, handoff_params, refuse_unsupported
from kvrelay.server.usage import Usage
from kvrelay.web.apis import Api
from kvrelay.web.responder import Writer

_STRUCTURES = ("structured_outputs", "structural_tag", "guided_json", "guided_regex", "guided_choice", "guided_grammar")
_ONLY_IN_CHAT: Refusals = {
    "n": ("more than one reply outside chat completions", [1]),
    "logit_bias": ("biasing tokens outside chat completions", [{}]),
    "documents": ("passing documents outside chat completions", [[]]),
    "include_reasoning": ("hiding the reasoning outside chat completions", [True]),
    "truncate_prompt_tokens": ("cutting the prompt outside chat completions", []),
    "response_format": ("this way to ask for a structure outside chat completions", [{"type": "text"}]),
    **dict.fromkeys(_STRUCTURES, ("this way to ask for a structure outside chat completions", [])),
}


class TurnFields(GenerationFields, SamplingFields):
    chat_template_kwargs: JsonObject = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _refuse_extensions(cls, data: dict[str, Any]) -> dict[str, Any]:
        refuse_unsupported(data, {**UNSUPPORTED_EXTENSIONS, **_ONLY_IN_CHAT})
        return data

    def sampling_params(self, **own: Any) -> SamplingParams:
        """The API's own fields win, where they are not None."""
        named = {name: value for name, value in own.items() if value is not None}
        return SamplingParams(**(own | self.given_sampling() | named))


def turn_job(
    conversation: Conversation, params: SamplingParams, frontend: Frontend, cache: CacheOptions, extras: Extras
) -> Job:
    """Agents ask for long replies without knowing the context's length, so a limit is cut to the room that is left."""
    job = with_breakpoints(chat_job(conversation, params, frontend, cache, extras), conversation, frontend)
    room = min(frontend.info.max_seq_len, frontend.info.cache_tokens) - len(job.prompt)
    if params.max_tokens is not None and 0 < room < params.max_tokens:
        return replace(job, params=replace(job.params, max_tokens=room))
    return job


def count_tokens(conversation: Conversation, frontend: Frontend) -> int:
    return len(frontend.prompts.encode_chat(conversation.chat(frontend.tokenizer.dialect), must_fit=False).token_ids)


@dataclass(slots=True)
class Turn:
    """A reply whose first token has come."""

    generation: Generation
    usage: Usage
    kept_tokens: Mapping[int, int]
    """As `newly_kept` gives them."""
    deltas: list[Delta] = field(default_factory=list)
    """Those that have come since the event before this one."""


class Translator(Protocol):
    """Makes an API's events from ours. Each has its name as its `type`."""

    def begin(self) -> Iterator[JsonObject]: ...

    def add(self, event: Event) -> Iterator[JsonObject]: ...

    def whole(self) -> JsonObject:
        """The reply as one document, after its `End`."""


async def serve_turn(
    frontend: Frontend,
    job: Job,
    translate: Callable[[Turn], Translator],
    writer: Writer,
    *,
    stream_as: Api | None,
    only_prompt: bool,
) -> None:
    """With `only_prompt`, the client gets no token, and the prompt's KV is all that is wanted."""
    with closing(MergedStream(frontend)) as deltas:
        deltas.submit([job])
        _, first = await anext(deltas)  # before the status line, since the engine may still refuse the request
        generation, usage = deltas.generations[0], Usage(len(job.prompt))
        usage.count_prompt(0, generation)
        turn = Turn(generation, usage, newly_kept(job, usage.cached_tokens, frontend.info.tokens_per_block))
        translator = translate(turn)
        events = _translated(translator, _nothing() if only_prompt else _events(turn, first, deltas))
        if stream_as and not job.extras.hands_off:
            await _stream(events, writer, stream_as)
        else:
            async for _ in events:
                pass
            ticket = {"disaggregated_params": handoff_params(generation.ticket)} if generation.ticket else {}
            await writer.json(translator.whole() | ticket)


@contextmanager
def renaming_fields(names: Mapping[str, str]) -> Iterator[None]:
    """The layers below name a field as chat completions do."""
    try:
        yield
    except RequestError as error:
        error.field = names.get(error.field, error.field)
        raise


async def _events(turn: Turn, delta: Delta, rest: MergedStream) -> AsyncIterator[Event]:
    while True:
        turn.usage.completion_tokens += 1
        turn.usage.reasoning_tokens += delta.is_reasoning
        turn.deltas.append(delta)
        for event in events_of([delta], turn.generation):
            yield event
            turn.deltas.clear()
        if delta.finish_reason:
            return
        _, delta = await anext(rest)


async def _nothing() -> AsyncIterator[Event]:
    yield End("length")


async def _translated(translator: Translator, events: AsyncIterator[Event]) -> AsyncIterator[JsonObject]:
    for document in translator.begin():
        yield document
    async for event in events:
        for document in translator.add(event):
            yield document


async def _stream(events: AsyncIterator[JsonObject], writer: Writer, api: Api) -> None:
    first, count = await anext(events), 1
    await writer.start_events()
    await writer.event(first, first["type"])
    try:
        async for event in events:
            await writer.event(event, event["type"])
            count += 1
    except KvRelayError as error:
        for event in api.failure_events(error, first, count):
            await writer.event(event, event["type"])
    await writer.end_events(api)
