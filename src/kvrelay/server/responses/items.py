"""The input items of a request to `/v1/responses`. A response's output items are among them."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from kvrelay.server.conversation import MAX_PARTS
from kvrelay.server.fields import TTL_MS, Fields, text_as
from kvrelay.server.responses.tools import CUSTOM_INPUT, full_name
from kvrelay.server.transcript import Transcript, unpack_thought
from kvrelay.web.response_ids import item_type

_PARTS = Field(max_length=MAX_PARTS, fail_fast=True)


class CacheBreakpoint(Fields):
    ttl: Literal["30m", "12h"] | None = None


class TextPart(Fields):
    type: Literal["input_text", "output_text", "text"]
    text: str
    prompt_cache_breakpoint: CacheBreakpoint | None = None


class RefusalPart(Fields):
    type: Literal["refusal"]
    refusal: str


class ImagePart(Fields):
    type: Literal["input_image"]
    image_url: str
    detail: str = "auto"
    prompt_cache_breakpoint: CacheBreakpoint | None = None


Part = Annotated[TextPart | RefusalPart | ImagePart, Field(discriminator="type")]
Content = Annotated[list[Part], _PARTS, text_as(lambda text: {"type": "input_text", "text": text})]


class Identified(Fields):
    id: str | None = None
    status: str = "completed"


class Message(Identified):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ThoughtPart(Fields):
    type: str = "reasoning_text"
    text: str


class Reasoning(Identified):
    type: Literal["reasoning"]
    content: Annotated[list[ThoughtPart], _PARTS] = Field(default_factory=list)
    summary: Annotated[list[ThoughtPart], _PARTS] = Field(default_factory=list)
    encrypted_content: str = ""

    @property
    def thought(self) -> str:
        """Clients keep one or another of the three."""
        content, summary = ("\n".join(part.text for part in parts) for parts in (self.content, self.summary))
        return content or unpack_thought(self.encrypted_content) or summary


class Called(Identified):
    call_id: str
    name: str
    namespace: str | None = None


class FunctionCall(Called):
    type: Literal["function_call"]
    arguments: str = ""


class CustomCall(Called):
    type: Literal["custom_tool_call"]
    input: str = ""


class CallOutput(Identified):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: Content


class Reference(Fields):
    type: Literal["item_reference"]
    id: str


def _with_type(item: Any) -> Any:
    return {**item, "type": item_type(item)} if isinstance(item, dict) else item


Item = Message | Reasoning | FunctionCall | CustomCall | CallOutput
StoredItem = Annotated[Item, Field(discriminator="type")]
InputItem = Annotated[Item | Reference, Field(discriminator="type"), BeforeValidator(_with_type)]


def read_item(item: Item, transcript: Transcript, default_ttl: str) -> None:
    match item:
        case Message():
            transcript.turn(item.role)
            _read_parts(item.content, transcript, default_ttl)
        case Reasoning():
            transcript.thought(item.thought)
        case FunctionCall():
            transcript.call(item.call_id, full_name(item.namespace, item.name), item.arguments)
        case CustomCall():
            transcript.call(item.call_id, full_name(item.namespace, item.name), {CUSTOM_INPUT: item.input})
        case CallOutput():
            transcript.result(item.call_id)
            _read_parts(item.output, transcript, default_ttl)


def _read_parts(parts: list[Part], transcript: Transcript, default_ttl: str) -> None:
    for part in parts:
        if isinstance(part, RefusalPart):
            transcript.text(part.refusal)
            continue
        if isinstance(part, TextPart):
            transcript.text(part.text)
        else:
            transcript.image(part.image_url)
        if point := part.prompt_cache_breakpoint:
            transcript.keep(TTL_MS[point.ttl or default_ttl])
