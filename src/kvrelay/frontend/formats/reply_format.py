"""What a chat reply may hold, and how a model writes its thoughts and its tool calls.

`reply_grammar` holds the model to a `ReplyFormat`, and `ReplyParser` takes the reply apart by it.
"""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from kvrelay.errors import RequestError
from kvrelay.frontend.formats.call_ids import CALL_ID_CHARS as CALL_ID_CHARS
from kvrelay.frontend.formats.families import HARMONY, PLAIN_JSON, THINK
from kvrelay.frontend.formats.spelling import MARKER, CallFormat, ThoughtFormat

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
ALL = sys.maxsize

ThoughtPlace = Literal["reasoning_content", "reasoning", "thinking", "part", "content"]
"""A field of the assistant's message, a part of its content, or the start of its content."""

Thinking = Literal["no", "may_begin", "begun"]
"""Where a prompt leaves the model."""

Opening = Literal["continues", "new", "after_space"]
"""Whether a reply's text goes on from the prompt's, is a new text, or is one that the template puts a space before."""


@dataclass(frozen=True, slots=True)
class Newlines:
    """How many belong to the template at each place in a reply. Any more are the model's, and must come back."""

    before_thought: int = ALL
    after_thought: int = ALL
    before_content: int = ALL
    before_calls: int = ALL
    before_reply: int = 0


@dataclass(frozen=True, slots=True)
class Dialect:
    """A model's way of writing, as told by its chat template."""

    template: str
    thought: ThoughtFormat | None = None
    calls: CallFormat | None = None
    thought_place: ThoughtPlace = "reasoning_content"
    """Where the template looks for the thought of an earlier reply."""
    takes_text_arguments: bool = False
    """Whether the template wants a call's arguments as JSON text, and not as an object."""
    takes_later_system: bool = True
    """Whether a conversation can go on after a system message that is not its first."""
    newlines: Newlines = Newlines()
    efforts: tuple[str, ...] = ("none", *EFFORTS)
    """The values of `reasoning_effort` that the template does not refuse."""

    def reads(self, name: str) -> bool:
        """Whether a variable, or a message's field, can change the prompt."""
        return name in self.template

    @property
    def thinks(self) -> bool:
        return self.thought is not None

    @property
    def thinking_switch(self) -> str | None:
        """The variable that turns thought on and off: Qwen's and GLM's, or DeepSeek's."""
        if self.reads("enable_thinking"):
            return "enable_thinking"
        return "thinking" if re.search(r"\sthinking is (not )?defined", self.template) else None

    @property
    def markers_within_turn(self) -> frozenset[str]:
        """What the model writes in a reply, and which neither begins nor ends a turn."""
        thought = self.thought or THINK
        if thought.channels or self.calls == HARMONY:
            return frozenset()
        return frozenset(MARKER.findall(thought.opening + thought.closing)) | (self.calls or PLAIN_JSON).markers

    def effort_variables(self, effort: str | None) -> dict[str, Any]:
        """The template's variables that ask for one of OpenAI's levels of reasoning effort."""
        if effort is None:
            return {}
        variables: dict[str, Any] = {}
        if self.reads("reasoning_effort") and (effort in self.efforts or not self.thinking_switch or effort != "none"):
            variables["reasoning_effort"] = self._nearest(effort)
        if switch := self.thinking_switch:
            variables[switch] = effort != "none"
        if variables or self.thinks == (effort != "none"):
            return variables
        reason = "cannot switch thinking off" if self.thinks else "knows no thinking"
        message = f"this model's chat template {reason}, so it has no reasoning_effort of {effort}"
        raise RequestError("reasoning_effort", message)

    def thinking_after(self, prompt: str, begun_reply: str = "") -> Thinking:
        """`begun_reply` is the end of `prompt`, if the model is to go on with a message."""
        if self.thought is None:
            return "no"
        end, opening, closing = prompt.rstrip(), self.thought.opening, self.thought.closing
        if self.thought.channels:
            return "may_begin" if not begun_reply else "no"
        if end.endswith(opening) or begun_reply.rfind(opening) > begun_reply.rfind(closing):
            return "begun"
        return "no" if begun_reply or end.endswith(closing) else "may_begin"

    def _nearest(self, effort: str) -> str:
        """Clients have a default level, and many a template knows only some. Of two as near, it is the higher."""
        known, levels = [each for each in reversed(EFFORTS) if each in self.efforts], ("none", *EFFORTS)
        if effort in self.efforts or effort not in levels or not known:
            return effort
        return min(known, key=lambda each: abs(levels.index(each) - levels.index(effort)))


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
        is_known, may_call = self.dialect.calls is not None, any(tool.allowed for tool in tools)
        if may_call and not must_call and not is_known:
            advice = "set tool_choice to required, or start the server with --tool-call-parser"
            raise RequestError("tool_choice", f"this model's way of writing tool calls is not known; {advice}")
        shown = tuple(tools) if may_call or is_known else ()
        return replace(self, tools=shown, must_call=must_call, parallel_calls=parallel_calls, answer=answer)

    def under_own_grammar(self) -> Self:
        """For a caller's grammar that binds the whole reply: the first space, and any thought."""
        return replace(self, thinking="no" if self.thinking == "no" else "may_begin", opening="continues")

    @property
    def thought(self) -> ThoughtFormat:
        return self.dialect.thought or THINK

    @property
    def calls(self) -> CallFormat:
        return self.dialect.calls or PLAIN_JSON

    @property
    def allowed_tools(self) -> list[Tool]:
        return [tool for tool in self.tools if tool.allowed]

    @property
    def markers(self) -> frozenset[str]:
        """What the parser has to see, even if the tokenizer counts it as special."""
        thought = "" if self.thinking == "no" else self.thought.opening + self.thought.closing
        return frozenset(MARKER.findall(thought)).union(self.calls.markers if self.allowed_tools else ())
