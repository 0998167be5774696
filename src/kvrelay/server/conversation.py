"""A conversation as every API translates its request into one, and the engine's job that answers it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from kvrelay.core.sampling import SamplingParams
from kvrelay.errors import RequestError
from kvrelay.frontend.formats.reply_format import Dialect, Tool
from kvrelay.frontend.formats.reply_grammar import reply_grammar
from kvrelay.frontend.frontend import CacheOptions, Extras, Frontend, Job
from kvrelay.frontend.text.chat import Chat, ChatMessage
from kvrelay.frontend.truncation import Truncation

MAX_MESSAGES = 16384
MAX_PARTS = 4096
"""In one message."""
MAX_PARTS_AND_CALLS = 32768
"""In all the messages together."""
MAX_TOOLS = 1024
TOOL_NAME = r"^[A-Za-z0-9_.:/-]{1,256}$"

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolChoice:
    allowed: frozenset[str] | None = None
    """The names that may be called. None allows every tool."""
    must_call: bool = False
    parallel: bool = True


class Breakpoint(NamedTuple):
    """The KV up to here is to be kept for a time: that of the messages before this one, and of its first parts."""

    message: int
    parts: int
    ttl_ms: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Conversation:
    """Errors about it name its parts as chat completions do, and each API renames them."""

    messages: Sequence[ChatMessage]
    tools: Sequence[Mapping[str, Any]] = ()
    """Each has a `name`, and may have a `description`, `parameters` and `strict`."""
    unlisted_tools: Sequence[Mapping[str, Any]] = ()
    """These may be called too, but a message shows them, and not the template."""
    tool_choice: ToolChoice = ToolChoice()
    effort: Effort | None = None
    insists_on_effort: bool = True
    """Whether an effort that the model cannot make is an error. Some agents name one whatever the model."""
    breakpoints: Sequence[Breakpoint] = ()
    answer: Callable[[], str | None] = lambda: None
    """Makes the Lark grammar of the reply's content, which can take long."""
    variables: Mapping[str, Any] = field(default_factory=dict)
    """For the chat template."""
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    documents: Sequence[Mapping[str, str]] = ()
    truncation: Truncation = field(default_factory=Truncation)

    def chat(self, dialect: Dialect) -> Chat:
        return Chat(
            self.messages,
            {**self._effort_variables(dialect), **self.variables},
            [{"type": "function", "function": tool} for tool in self.tools],
            add_generation_prompt=self.add_generation_prompt and not self.continue_final_message,
            continue_final_message=self.continue_final_message,
            documents=self.documents,
        )

    def offered_tools(self) -> list[Tool]:
        allowed = self._allowed_names()
        return [
            Tool(each["name"], each.get("parameters"), each.get("strict", False), each["name"] in allowed)
            for each in (*self.tools, *self.unlisted_tools)
        ]

    def _effort_variables(self, dialect: Dialect) -> dict[str, Any]:
        try:
            return dialect.effort_variables(self.effort)
        except RequestError:
            if self.insists_on_effort:
                raise
            return {}

    def _allowed_names(self) -> frozenset[str]:
        offered = frozenset(tool["name"] for tool in (*self.tools, *self.unlisted_tools))
        allowed = offered if self.tool_choice.allowed is None else self.tool_choice.allowed
        if unknown := allowed - offered:
            raise RequestError("tool_choice", f"tool_choice names {min(unknown)}, which is not among the tools")
        if self.tool_choice.must_call and not allowed:
            raise RequestError("tool_choice", "tool_choice asks for a call, but there is no tool to call")
        return allowed


def chat_job(
    conversation: Conversation, params: SamplingParams, frontend: Frontend, cache: CacheOptions, extras: Extras
) -> Job:
    """This tokenises and compiles, so it blocks."""
    tokenizer, tools, choice = frontend.tokenizer, conversation.offered_tools(), conversation.tool_choice
    answer = conversation.answer()
    prompt = frontend.truncator(conversation.truncation, params).chat(conversation.chat(tokenizer.dialect))
    form = prompt.form.asking(tools=tools, must_call=choice.must_call, parallel_calls=choice.parallel, answer=answer)
    if params.max_tokens is None:
        params = frontend.with_default_limit(params, prompt.token_ids)
    params = replace(params, grammar=reply_grammar(form, tokenizer.added_token))
    return Job(prompt.token_ids, params, cache, replace(extras, images=prompt.images, form=form))
