"""The body of `/v1/chat/completions`: the conversation, the tools that it offers, and how they may be called."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field, field_validator, model_validator

from kvrelay.errors import RequestError
from kvrelay.frontend.text.chat import require_content
from kvrelay.server.conversation import (
    MAX_MESSAGES,
    MAX_PARTS,
    MAX_PARTS_AND_CALLS,
    MAX_TOOLS,
    TOOL_NAME,
    Conversation,
    Effort,
    ToolChoice,
)
from kvrelay.server.fields import Fields, JsonObject, or_else
from kvrelay.server.openai.body import UNSUPPORTED_IN_CHAT, GenerationBody

ToolList = Field(max_length=MAX_TOOLS, fail_fast=True)


class Function(Fields):
    name: Annotated[str, Field(pattern=TOOL_NAME)]
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool = False


class FunctionTool(Fields):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Annotated[list[FunctionTool], ToolList]


class AllowedToolsChoice(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ToolFields(Fields):
    tools: Annotated[list[FunctionTool], ToolList] = Field(default_factory=list)
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | FunctionTool | AllowedToolsChoice,
        or_else("tool_choice", "none, auto, required, a function by its name, or allowed_tools"),
    ] = "auto"
    parallel_tool_calls: bool = True

    @property
    def calls(self) -> ToolChoice:
        parallel = self.parallel_tool_calls
        match self.tool_choice:
            case FunctionTool(function=function):
                return ToolChoice(allowed=frozenset([function.name]), must_call=True, parallel=False)
            case AllowedToolsChoice(allowed_tools=listed):
                names = frozenset(tool.function.name for tool in listed.tools)
                return ToolChoice(allowed=names, must_call=listed.mode == "required", parallel=parallel)
            case "none":
                return ToolChoice(allowed=frozenset(), parallel=parallel)
        return ToolChoice(must_call=self.tool_choice == "required", parallel=parallel)


class TextPart(Fields):
    type: Literal["text"]
    text: str


class ImageUrl(Fields):
    url: str


class ImagePart(Fields):
    type: Literal["image_url"]
    image_url: ImageUrl | str


Part = Annotated[TextPart | ImagePart, Field(discriminator="type")]


class CalledFunction(Fields):
    name: str
    arguments: str | JsonObject = ""


class ToolCall(Fields):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        str | Annotated[list[Part], Field(max_length=MAX_PARTS, fail_fast=True)],
        or_else("messages", f"a string, or up to {MAX_PARTS} text and image_url parts", subject="a message's content"),
    ] = ""
    name: str | None = None
    reasoning_content: Annotated[str | None, Field(validation_alias=AliasChoices("reasoning_content", "reasoning"))] = (
        None
    )
    tool_calls: Annotated[list[ToolCall], ToolList] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _loses_nothing(cls, data: object) -> object:
        if isinstance(data, dict):
            require_content(data)
            if data.get("function_call") is not None:
                raise RequestError("messages", "function_call: the older form of tool_calls is not supported")
        return data


class ConversationFields(ToolFields):
    """All that shapes the prompt."""

    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    chat_template_kwargs: JsonObject = Field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    reasoning_effort: Effort | None = None
    documents: Annotated[list[JsonObject], Field(max_length=MAX_PARTS, fail_fast=True)] = Field(default_factory=list)

    @field_validator("documents")
    @classmethod
    def _hold_only_text(cls, documents: list[JsonObject]) -> list[JsonObject]:
        """As a type, this would make an error for each wrong value."""
        if not all(isinstance(value, str) for document in documents for value in document.values()):
            raise RequestError("documents", "the fields of documents must be strings")
        return documents

    @field_validator("messages", mode="before")
    @classmethod
    def _count_first(cls, messages: object) -> object:
        """pydantic would make an object of each part before anything counted them, which takes seconds."""
        if not isinstance(messages, list):
            return messages
        if len(messages) > MAX_MESSAGES:
            raise RequestError("messages", f"there may be at most {MAX_MESSAGES} messages")
        values = (each.get(key) for each in messages if isinstance(each, dict) for key in ("content", "tool_calls"))
        if sum(len(value) for value in values if isinstance(value, list)) > MAX_PARTS_AND_CALLS:
            raise RequestError("messages", f"the messages may have {MAX_PARTS_AND_CALLS} parts and tool calls in all")
        return messages

    def conversation(self) -> Conversation:
        if self.continue_final_message and self.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt cannot both be true"
            raise RequestError("continue_final_message", message)
        return Conversation(
            messages=[message.model_dump(exclude_none=True) for message in self.messages],
            tools=[tool.function.model_dump(exclude_unset=True) for tool in self.tools],
            tool_choice=self.calls,
            effort=self.reasoning_effort,
            variables=self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt is not False,
            continue_final_message=self.continue_final_message,
            documents=self.documents,
        )


class ChatBody(GenerationBody, ConversationFields):
    logprobs: bool = False
    top_logprobs: int = 0
    include_reasoning: bool = True

    default_max_tokens = None
    unsupported = UNSUPPORTED_IN_CHAT

    @property
    def may_be_slow(self) -> bool:
        parts = (part for message in self.messages if not isinstance(message.content, str) for part in message.content)
        return super().may_be_slow or bool(self.tools) or any(isinstance(part, ImagePart) for part in parts)

    def _own_params(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs", "top_logprobs needs logprobs to be true")
        return {"logprobs": self.top_logprobs if self.logprobs else None, "prompt_logprobs": self.num_prompt_logprobs}

    def _own_names(self) -> dict[str, str]:
        grammar = "tools" if self.calls.must_call else self.structure_field or "tools"
        return {"prompt": "messages", "images": "messages", "logprobs": "top_logprobs", "grammar": grammar}
