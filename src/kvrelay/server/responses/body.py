"""The body of `/v1/responses`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from kvrelay.core.sampling import SamplingParams
from kvrelay.errors import RequestError
from kvrelay.frontend.formats.grammars import json_lark
from kvrelay.server.conversation import MAX_MESSAGES, Conversation, Effort
from kvrelay.server.fields import (
    FAIL_FAST,
    Fields,
    JsonObject,
    PromptCacheOptions,
    Refusals,
    Texts,
    refuse_unsupported,
    text_as,
)
from kvrelay.server.responses.items import InputItem, Item, Reference, StoredItem, read_item
from kvrelay.server.responses.tools import ToolFields
from kvrelay.server.transcript import Transcript, count_first
from kvrelay.server.turns import TurnFields

MAX_METADATA_KEYS = 16

UNSUPPORTED: Refusals = {
    "background": ("answering in the background", [False]),
    "conversation": ("keeping a conversation other than by previous_response_id", []),
    "prompt": ("a stored prompt", []),
    "context_management": ("compacting the context on the server", [[]]),
    "moderation": ("moderation", []),
}
_ECHOED = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "reasoning",
    "text",
    "tool_choice",
    "tools",
    "top_logprobs",
    "truncation",
}


class PlainFormat(Fields):
    type: Literal["text", "json_object"]


class SchemaFormat(Fields):
    type: Literal["json_schema"]
    name: str = "response"
    description: str | None = None
    json_schema: Annotated[JsonObject, Field(alias="schema")]
    strict: bool | None = None


class TextOptions(Fields):
    format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] = PlainFormat(type="text")

    def lark(self) -> str | None:
        if isinstance(self.format, SchemaFormat):
            return json_lark(self.format.json_schema)
        return json_lark(None) if self.format.type == "json_object" else None


class ReasoningOptions(Fields):
    effort: Effort | None = None


class ResponseCacheOptions(PromptCacheOptions):
    prewarm: bool = False


class ResponsesBody(TurnFields, ToolFields):
    input: Annotated[list[InputItem], FAIL_FAST, text_as(lambda text: {"role": "user", "content": text})] = Field(
        default_factory=list
    )
    instructions: str | None = None
    previous_response_id: str | None = None
    stored_items: dict[str, Annotated[list[StoredItem], FAIL_FAST]] = Field(default_factory=dict)
    """What the ids in this request stand for, if the router has fetched that from another server."""
    store: bool = True
    max_output_tokens: int | None = None
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Texts = Field(default_factory=list)
    top_logprobs: int = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] = Field(
        default_factory=dict
    )
    prompt_cache_options: ResponseCacheOptions | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_early(cls, data: dict[str, Any]) -> dict[str, Any]:
        refuse_unsupported(data, UNSUPPORTED)
        count_first("input", data.get("input"))
        for field, limit in (("metadata", MAX_METADATA_KEYS), ("stored_items", MAX_MESSAGES)):
            if isinstance(given := data.get(field), dict) and len(given) > limit:
                raise RequestError(field, f"{field} may have at most {limit} keys")
        if isinstance(stored := data.get("stored_items"), dict):
            count_first("input", [item for items in stored.values() if isinstance(items, list) for item in items])
        return data

    @property
    def only_prompt(self) -> bool:
        return bool(self.prompt_cache_options and self.prompt_cache_options.prewarm)

    def stored_ids(self) -> list[str]:
        """Of the response that it continues, and of the items that it refers to."""
        ids = [item.id for item in self.input if isinstance(item, Reference)]
        ids += [] if self.previous_response_id is None else [self.previous_response_id]
        if len(set(ids)) < len(ids):  # or a short body could stand for a prompt of any size
            raise RequestError("input", "input refers to one item twice")
        return ids

    def conversation(self, items: Sequence[Item]) -> Conversation:
        """`items` are the whole input, with the stored ones in their places."""
        transcript = Transcript()
        if self.instructions:
            transcript.turn("system")
            transcript.text(self.instructions)
        for item in items:
            read_item(item, transcript, (self.prompt_cache_options or PromptCacheOptions()).ttl)
        return Conversation(
            messages=transcript.messages(),
            tools=[each.function() for each in self.offered().values()],
            tool_choice=self.calls(),
            effort=self.reasoning.effort,
            insists_on_effort=False,
            answer=self.text.lark,
            variables=self.chat_template_kwargs,
            breakpoints=() if self.kv_cache_retention else transcript.breakpoints,
        )

    def params(self) -> SamplingParams:
        is_scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        limit = 1 if self.only_prompt else self.max_output_tokens
        return self.sampling_params(max_tokens=limit, logprobs=self.top_logprobs if is_scored else None)

    def echo(self) -> JsonObject:
        """The fields that a response repeats."""
        return self.model_dump(include=_ECHOED, by_alias=True) | {"prompt_cache_key": self.prompt_cache_key or None}

    def field_names(self) -> dict[str, str]:
        grammar = "tools" if self.text.format.type == "text" or self.calls().must_call else "text"
        names = {"max_tokens": "max_output_tokens", "logprobs": "top_logprobs", "grammar": grammar}
        return names | dict.fromkeys(("prompt", "messages", "images"), "input")


class StoredItemsBody(Fields):
    ids: Annotated[list[str], Field(max_length=MAX_MESSAGES + 1, fail_fast=True)]
    cache_salt: str | None = None
