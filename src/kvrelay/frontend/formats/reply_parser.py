"""Takes a chat reply apart into reasoning, content and tool calls, as it arrives."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from string import whitespace
from typing import Self

from pydantic_core import from_json

from kvrelay.frontend.formats.dialect import CALL_CLOSE, CALL_OPEN, PYTHON_TAG, THINK_CLOSE, THINK_OPEN
from kvrelay.frontend.formats.reply_format import ReplyFormat
from kvrelay.frontend.formats.text_reader import JsonEnd, TextReader, Waiting

_CALL_HEAD = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')
"""The usual start of a call, after which its arguments can be passed on before they are complete."""


@dataclass(slots=True)
class CallPart:
    index: int
    name: str | None
    """Set on the first part of a call only."""
    arguments: str = ""


@dataclass(slots=True)
class ParsedDelta:
    reasoning: str = ""
    content: str = ""
    calls: list[CallPart] = field(default_factory=list)

    @classmethod
    def joined(cls, pieces: Sequence[Self]) -> Self:
        calls: dict[int, CallPart] = {}
        for part in (part for piece in pieces for part in piece.calls):
            calls.setdefault(part.index, CallPart(part.index, part.name)).arguments += part.arguments
        reasoning, content = "".join(each.reasoning for each in pieces), "".join(each.content for each in pieces)
        return cls(reasoning, content, list(calls.values()))


class ReplyParser:
    """What it gives adds up to the same wherever the text is cut. Text that only looks like a call stays content."""

    def __init__(self, form: ReplyFormat) -> None:
        self.is_reasoning = form.thinking == "begun"
        self._form = form
        self._num_calls = 0
        self._num_whole_calls = 0
        self._parts = ParsedDelta()
        self._text = TextReader()
        self._reading = self._read_reply()

    @property
    def made_calls(self) -> bool:
        return 0 < self._num_calls == self._num_whole_calls

    def feed(self, text: str, *, is_last: bool) -> None:
        self._text.unread += text
        self._text.has_ended = is_last
        next(self._reading, None)

    def take(self) -> ParsedDelta:
        """What has become certain since the last call."""
        parts, self._parts = self._parts, ParsedDelta()
        return parts

    def _read_reply(self) -> Waiting[None]:
        if self._form.thinking != "no":
            yield from self._read_thought()
        if self._form.allowed_tools:
            yield from self._read_tagged_calls() if self._form.call_style == "hermes" else self._read_bare_calls()
        yield from self._text.copy_rest(self._add_content)

    def _read_thought(self) -> Waiting[None]:
        if (yield from self._text.accept(THINK_OPEN)) or self.is_reasoning:
            self.is_reasoning = True
            yield from self._text.skip("\n")
            yield from self._text.copy_until(THINK_CLOSE, self._add_reasoning)
            self.is_reasoning = False
            yield from self._text.skip("\n")

    def _read_tagged_calls(self) -> Waiting[None]:
        while opening := (yield from self._text.copy_until(CALL_OPEN, self._add_content)):
            if (yield from self._read_call()):
                yield from self._text.accept(CALL_CLOSE)
                yield from self._text.skip(whitespace)
            else:
                self._add_content(opening)

    def _read_bare_calls(self) -> Waiting[None]:
        yield from self._text.accept(PYTHON_TAG)
        while (yield from self._read_call()):
            yield from self._text.skip(whitespace + ";,")

    def _read_call(self) -> Waiting[bool]:
        """Reads nothing unless a call comes next."""
        if not (yield from self._text.sees("{")):
            return False
        ending, searched = JsonEnd(), 0
        while not ((head := _CALL_HEAD.match(self._text.unread)) and self._may_call(head[1])):
            if (end := ending.find(self._text.unread[searched:])) is not None:
                return self._read_whole_call(searched + end)
            searched = len(self._text.unread)
            if not (yield from self._text.more()):
                return False
        self._text.take(head.end())
        self._begin_call(head[1])
        yield from self._read_arguments()
        return True

    def _read_arguments(self) -> Waiting[None]:
        ending = JsonEnd()
        if not (yield from self._text.copy_json(ending, self._add_arguments)):
            return
        self._num_whole_calls += ending.is_closed
        if not (yield from self._text.accept("}")) and (yield from self._text.sees(",")):
            yield from self._text.copy_json(JsonEnd(depth=1), lambda other_fields: None)

    def _read_whole_call(self, end: int) -> bool:
        """For a call whose fields come in an unusual order or form."""
        try:
            call = from_json(self._text.unread[:end])
        except ValueError:
            return False
        is_tagged = self._form.call_style == "hermes"
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {} if is_tagged else None))
        if not (isinstance(name, str) and self._may_call(name) and isinstance(arguments, dict | str)):
            return False
        self._text.take(end)
        self._begin_call(name)
        self._add_arguments(arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False))
        self._num_whole_calls += 1
        return True

    def _may_call(self, name: str) -> bool:
        return any(tool.name == name for tool in self._form.allowed_tools)

    def _begin_call(self, name: str) -> None:
        self._parts.calls.append(CallPart(self._num_calls, name))
        self._num_calls += 1

    def _add_arguments(self, text: str) -> None:
        if self._parts.calls:
            self._parts.calls[-1].arguments += text
        elif text:
            self._parts.calls.append(CallPart(self._num_calls - 1, None, text))

    def _add_reasoning(self, text: str) -> None:
        self._parts.reasoning += text

    def _add_content(self, text: str) -> None:
        self._parts.content += text
