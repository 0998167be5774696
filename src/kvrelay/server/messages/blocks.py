"""The messages, content blocks and tools of a request to `/v1/messages`."""

import json
from typing import Annotated, Literal

from pydantic import Field, model_validator

from kvrelay.errors import RequestError
from kvrelay.server.conversation import MAX_PARTS, TOOL_NAME
from kvrelay.server.fields import Fields, JsonObject, text_as

BY_TYPE = Field(discriminator="type")
PARTS = Field(max_length=MAX_PARTS, fail_fast=True)
TEXT_AS_BLOCK = text_as(lambda text: {"type": "text", "text": text})


class CacheControl(Fields):
    type: Literal["ephemeral"]
    ttl: Literal["5m", "1h"] = "5m"


class Block(Fields):
    cache_control: CacheControl | None = None


class ToolDefinition(Block):
    name: Annotated[str, Field(pattern=TOOL_NAME)]
    description: str | None = None
    input_schema: JsonObject
    input_examples: Annotated[list[JsonObject], PARTS] | None = None
    strict: bool = False
    defer_loading: bool = False

    @model_validator(mode="before")
    @classmethod
    def _is_the_clients_own(cls, data: object) -> object:
        if isinstance(data, dict) and (kind := data.get("type")) not in (None, "custom"):
            message = f"tools: {str(kind)[:100]} is one of Anthropic's own tools; give a tool with an input_schema"
            raise RequestError("tools", message)
        return data

    def function(self) -> JsonObject:
        examples = (f"Example input: {json.dumps(each, ensure_ascii=False)}" for each in self.input_examples or ())
        description = "\n".join(filter(None, (self.description, *examples)))
        fields = {"name": self.name, "description": description, "parameters": self.input_schema, "strict": self.strict}
        return {name: value for name, value in fields.items() if value}


class TextBlock(Block):
    type: Literal["text"]
    text: str


class Base64Image(Fields):
    type: Literal["base64"]
    media_type: Literal["image/jpeg", "image/png", "image/gif", "image/webp"]
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class UrlImage(Fields):
    type: Literal["url"]
    url: str


class ImageBlock(Block):
    type: Literal["image"]
    source: Annotated[Base64Image | UrlImage, BY_TYPE]


class TextSource(Fields):
    type: Literal["text"]
    data: str


class ContentSource(Fields):
    type: Literal["content"]
    content: Annotated[list[Annotated[TextBlock | ImageBlock, BY_TYPE]], PARTS, TEXT_AS_BLOCK]


class NoCitations(Fields):
    enabled: Literal[False] = False


class DocumentBlock(Block):
    type: Literal["document"]
    source: Annotated[TextSource | ContentSource, BY_TYPE]
    title: str = ""
    context: str = ""
    citations: NoCitations | None = None


class SearchResultBlock(Block):
    type: Literal["search_result"]
    source: str
    title: str
    content: Annotated[list[TextBlock], PARTS]
    citations: NoCitations | None = None


class ToolReferenceBlock(Block):
    type: Literal["tool_reference"]
    tool_name: str


class ThinkingBlock(Block):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


class ToolUseBlock(Block):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject


Shown = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock


class ToolResultBlock(Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[Annotated[Shown | ToolReferenceBlock, BY_TYPE]], PARTS, TEXT_AS_BLOCK] = Field(
        default_factory=list
    )
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"


class NamedTool(Fields):
    type: Literal["tool_reference"]
    name: str


class DefinedTool(Fields):
    type: Literal["tool_definition"]
    definition: ToolDefinition


class ToolAdditionBlock(Block):
    type: Literal["tool_addition"]
    tool: Annotated[NamedTool | DefinedTool, BY_TYPE]


class ToolRemovalBlock(Block):
    type: Literal["tool_removal"]
    tool: NamedTool


class UserMessage(Fields):
    role: Literal["user"]
    content: Annotated[list[Annotated[Shown | ToolResultBlock, BY_TYPE]], PARTS, TEXT_AS_BLOCK]


class AssistantMessage(Fields):
    role: Literal["assistant"]
    content: Annotated[list[Annotated[TextBlock | ThinkingBlock | ToolUseBlock, BY_TYPE]], PARTS, TEXT_AS_BLOCK]


class SystemMessage(Fields):
    role: Literal["system"]
    content: Annotated[
        list[Annotated[TextBlock | ToolAdditionBlock | ToolRemovalBlock, BY_TYPE]], PARTS, TEXT_AS_BLOCK
    ] = Field(default_factory=list)
    clear_at: Literal["next_user_message", "never"] = "never"


Message = Annotated[UserMessage | AssistantMessage | SystemMessage, Field(discriminator="role")]
