"""What a chat reply may hold, and how a model writes its thoughts and its tool calls.

`reply_grammar` holds the model to a `ReplyFormat`, and `ReplyParser` takes the reply apart by it.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from kvrelay.errors import RequestError

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"
MARKERS = (THINK_OPEN, THINK_CLOSE, CALL_OPEN, CALL_CLOSE, PYTHON_TAG)
"""A model writes these within its turn, and none of them begins or ends one."""
CALL_ID_CHARS = 9
"""Mistral's templates take ids of just so many letters and digits, and no other template minds."""

CallStyle = Literal["hermes", "llama3"]
"""Hermes (and Qwen) put `{"name", "arguments"}` between tags. Llama 3's whole reply is `{"name", "parameters"}`."""

Thinking = Literal["no", "may_begin", "begun"]
"""Where a prompt leaves the model."""

Opening = Literal["continues", "new", "after_space"]
"""Whether a reply's text goes on from the prompt's, is a new text, or is one that the template puts a space before."""


@dataclass(frozen=True, slots=True)
class Dialect:
    """A model's way of writing, as told by its chat template."""

    template: str

    def reads(self, name: str) -> bool:
        """Whether a variable, or a message's field, can change the prompt."""
        return name in self.template

    @property
    def thinks(self) -> bool:
        return THINK_CLOSE in self.template

    @property
    def thinking_switch(self) -> str | None:
        """The variable that turns thought on and off: Qwen's and GLM's, or DeepSeek's."""
        if self.reads("enable_thinking"):
            return "enable_thinking"
        return "thinking" if re.search(r"\sthinking is (not )?defined", self.template) else None

    @property
    def call_style(self) -> CallStyle | None:
        # GLM and Qwen3-Coder use the same tags, with XML between them.
        if CALL_OPEN in self.template and not any(tag in self.template for tag in ("<arg_key>", "<function=")):
            return "hermes"
        if "ipython" in self.template and "parameters" in self.template:
            return "llama3"
        return None

    def effort_variables(self, effort: str | None) -> dict[str, Any]:
        """The template's variables that ask for one of OpenAI's levels of reasoning effort."""
        if effort is None:
            return {}
        variables: dict[str, Any] = {"reasoning_effort": effort} if self.reads("reasoning_effort") else {}
        if switch := self.thinking_switch:
            variables[switch] = effort != "none"
        if variables or self.thinks == (effort != "none"):
            return variables
        reason = "cannot switch thinking off" if self.thinks else "knows no thinking"
        message = f"this model's chat template {reason}, so it has no reasoning_effort of {effort}"
        raise RequestError("reasoning_effort", message)

    def thinking_after(self, prompt: str, begun_reply: str = "") -> Thinking:
        """`begun_reply` is the end of `prompt`, if the model is to go on with a message."""
        if not self.thinks:
            return "no"
        end = prompt.rstrip()
        if end.endswith(THINK_OPEN) or begun_reply.rfind(THINK_OPEN) > begun_reply.rfind(THINK_CLOSE):
            return "begun"
        return "no" if begun_reply or end.endswith(THINK_CLOSE) else "may_begin"


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    parameters: Mapping[str, Any] | None = None
    strict: bool = False
    """Its arguments must follow `parameters`, even in a call that the model was free not to make."""
    allowed: bool = True
    """If not, the prompt shows it but the model may not call it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplyFormat:
    """A `ChatPrompt` has one that fits its model. A request adds to it through `asking`."""

    dialect: Dialect = Dialect("")
    thinking: Thinking = "no"
    opening: Opening = "continues"
    tools: tuple[Tool, ...] = ()
    call_style: CallStyle = "llama3"
    must_call: bool = False
    parallel_calls: bool = True
    answer: str | None = None
    """A Lark grammar for the content."""

    def asking(
        self,
        *,
        tools: Sequence[Tool] = (),
        must_call: bool = False,
        parallel_calls: bool = True,
        answer: str | None = None,
    ) -> Self:
        """`tools` are all that the prompt shows, whether or not they are allowed."""
        style, may_call = self.dialect.call_style, any(tool.allowed for tool in tools)
        if may_call and not must_call and style is None:
            message = "this model writes calls in neither Hermes's nor Llama 3's format; set tool_choice to required"
            raise RequestError("tool_choice", message)
        shown = tuple(tools) if may_call or style else ()
        asked = replace(self, tools=shown, must_call=must_call, parallel_calls=parallel_calls, answer=answer)
        return replace(asked, call_style=style or "llama3")

    def under_own_grammar(self) -> Self:
        """For a caller's grammar that binds the whole reply: the first space, and any thought."""
        return replace(self, thinking="no" if self.thinking == "no" else "may_begin", opening="continues")

    @property
    def allowed_tools(self) -> list[Tool]:
        return [tool for tool in self.tools if tool.allowed]

    @property
    def markers(self) -> tuple[str, ...]:
        """What the parser has to see, even if the tokenizer counts it as special."""
        thought = () if self.thinking == "no" else (THINK_OPEN, THINK_CLOSE)
        return thought + ((CALL_OPEN, CALL_CLOSE) if self.allowed_tools and self.call_style == "hermes" else ())
