"""The bodies of `/v1/messages` and `/v1/messages/count_tokens`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from kvrelay.core.sampling import SamplingParams
from kvrelay.errors import RequestError
from kvrelay.frontend.formats.grammars import json_lark
from kvrelay.server.conversation import MAX_TOOLS, Conversation, Effort, ToolChoice
from kvrelay.server.fields import Fields, JsonObject, Refusals, Texts, refuse_unsupported
from kvrelay.server.messages.blocks import PARTS, TEXT_AS_BLOCK, CacheControl, Message, TextBlock, ToolDefinition
from kvrelay.server.messages.reader import BlockReader
from kvrelay.server.transcript import count_first
from kvrelay.server.turns import TurnFields
from kvrelay.web.errors import HttpError

UNSUPPORTED: Refusals = {
    "container": ("running code on the server", []),
    "compaction": ("compacting the context on the server", []),
    "resumption.type": ("resuming a reply by a token", ["disabled"]),
    "mcp_servers": ("calling MCP servers from the server", [[]]),
}


class Choice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _names_its_tool(self) -> Self:
        if self.type == "tool" and self.name is None:
            raise RequestError("tool_choice", "a tool_choice of type tool needs a name")
        return self

    def among(self, names: frozenset[str]) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice(allowed=frozenset([str(self.name)]), must_call=True, parallel=False)
        allowed = frozenset() if self.type == "none" else names
        return ToolChoice(allowed=allowed, must_call=self.type == "any", parallel=not self.disable_parallel_tool_use)


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    display: str = "summarized"


class OutputFormat(Fields):
    type: Literal["json_schema"]
    json_schema: Annotated[JsonObject, Field(alias="schema")]


class OutputConfig(Fields):
    effort: Effort | None = None
    format: OutputFormat | None = None


class ContextEdit(Fields):
    """Claude Code always sends this one. Which thoughts the model sees again is up to its chat template."""

    type: Literal["clear_thinking_20251015"]


class ContextManagement(Fields):
    edits: Annotated[list[ContextEdit], PARTS] = Field(default_factory=list)


class CountBody(TurnFields):
    """All that shapes the prompt."""

    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    system: Annotated[list[TextBlock], PARTS, TEXT_AS_BLOCK] = Field(default_factory=list)
    tools: Annotated[list[ToolDefinition], Field(max_length=MAX_TOOLS, fail_fast=True)] = Field(default_factory=list)
    tool_choice: Choice = Choice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    """The older place of `output_config.format`."""
    cache_control: CacheControl | None = None
    context_management: ContextManagement | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_early(cls, data: dict[str, Any]) -> dict[str, Any]:
        refuse_unsupported(data, UNSUPPORTED)
        if data.get("thread") is not None:  # at this code, Anthropic's clients go back to sending every message
            message = "thread: keeping a conversation on the server is not supported; send all of its messages"
            raise HttpError(400, message, param="thread", code="thread_unsupported_request")
        count_first("messages", data.get("messages"))
        return data

    @property
    def answer_format(self) -> OutputFormat | None:
        return self.output_config.format or self.output_format

    def conversation(self) -> Conversation:
        reader = BlockReader(self.tools)
        reader.read_system(self.system)
        reader.read_messages(self.messages)
        reader.keep(self.cache_control)
        listed = {tool.name: tool for tool in self.tools if not tool.defer_loading}
        if self.tool_choice.type == "tool":  # one that must be called cannot wait to be found
            listed |= {tool.name: tool for tool in self.tools if tool.name == self.tool_choice.name}
        messages, answer = reader.transcript.messages(), self.answer_format
        last = messages[-1] if messages else {}
        is_begun = last.get("role") == "assistant" and bool(last["content"]) and "tool_calls" not in last
        return Conversation(
            messages=messages,
            tools=[tool.function() for tool in listed.values()],
            unlisted_tools=[tool.function() for name, tool in reader.added.items() if name not in listed],
            tool_choice=self.tool_choice.among(frozenset([*listed, *reader.added]) - reader.removed),
            effort=self._effort(),
            insists_on_effort=False,
            answer=lambda: json_lark(answer.json_schema) if answer else None,
            variables=self.chat_template_kwargs,
            continue_final_message=is_begun,
            breakpoints=() if self.kv_cache_retention else reader.transcript.breakpoints,
        )

    def _effort(self) -> Effort:
        """A program that has not asked for thinking expects its text in the first block."""
        if self.thinking is None:
            return self.output_config.effort or "none"
        return "none" if self.thinking.type == "disabled" else self.output_config.effort or "medium"


class MessagesBody(CountBody):
    max_tokens: Annotated[int, Field(ge=0)]
    """With 0, only the prompt is computed."""
    stop_sequences: Texts = Field(default_factory=list)

    def params(self, *, can_end_thought: bool) -> SamplingParams:
        """Anthropic's budget is only a target, so a model that cannot be held to it still answers."""
        budget = self.thinking.budget_tokens if self.thinking and can_end_thought else None
        return self.sampling_params(
            max_tokens=self.max_tokens or 1, stop=self.stop_sequences or None, thinking_token_budget=budget
        )

    def field_names(self) -> dict[str, str]:
        is_of_answer = self.answer_format and self.tool_choice.type in ("auto", "none")
        grammar = "output_config" if is_of_answer else "tools"
        stop = "stop_sequences" if self.stop_sequences else "stop"
        return {"prompt": "messages", "images": "messages", "stop": stop, "grammar": grammar}
