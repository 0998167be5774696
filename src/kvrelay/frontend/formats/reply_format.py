"""What a chat reply may hold. `reply_grammar` holds the model to it, and `ReplyParser` takes the reply apart."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvrelay.frontend.formats.dialect import (
    CALL_CLOSE,
    CALL_OPEN,
    THINK_CLOSE,
    THINK_OPEN,
    CallStyle,
    Opening,
    Thinking,
)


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
    thinking: Thinking = "no"
    opening: Opening = "continues"
    tools: tuple[Tool, ...] = ()
    call_style: CallStyle = "llama3"
    must_call: bool = False
    parallel_calls: bool = True
    answer: str | None = None
    """A Lark grammar for the content."""

    @property
    def allowed_tools(self) -> list[Tool]:
        return [tool for tool in self.tools if tool.allowed]

    @property
    def markers(self) -> tuple[str, ...]:
        """What the parser has to see, even if the tokenizer counts it as special."""
        thought = () if self.thinking == "no" else (THINK_OPEN, THINK_CLOSE)
        return thought + ((CALL_OPEN, CALL_CLOSE) if self.allowed_tools and self.call_style == "hermes" else ())
