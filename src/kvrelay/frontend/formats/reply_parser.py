"""Takes a chat reply apart into reasoning, content and tool calls, as it arrives."""

import json
import re
import secrets
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from string import ascii_letters, digits, whitespace
from typing import Self, TypeVar

from pydantic_core import from_json

from kvrelay.frontend.formats.reply_format import (
    CALL_CLOSE,
    CALL_ID_CHARS,
    CALL_OPEN,
    PYTHON_TAG,
    THINK_CLOSE,
    THINK_OPEN,
    ReplyFormat,
)

_CALL_HEAD = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')
"""The usual start of a call, after which its arguments can be passed on before they are complete."""

T = TypeVar("T")
Waiting = Generator[None, None, T]
"""Yields whenever it needs more text, and returns a `T`."""

_STRUCTURE = re.compile(r'[\\"{}\[\]<]')


@dataclass(slots=True)
class CallPart:
    index: int
    name: str | None
    """Set on the first part of a call only."""
    arguments: str = ""
    """JSON text, which adds up to an object if the call is whole."""
    id: str | None = None
    """Set with the name. Some templates show it, so the client must get it unchanged."""
    is_whole: bool = False
    """Set on the last part of a call, unless it was cut short or broken."""


@dataclass(slots=True)
class ParsedDelta:
    reasoning: str = ""
    content: str = ""
    calls: list[CallPart] = field(default_factory=list)

    @classmethod
    def joined(cls, pieces: Sequence[Self]) -> Self:
        calls: dict[int, CallPart] = {}
        for part in (part for piece in pieces for part in piece.calls):
            call = calls.setdefault(part.index, CallPart(part.index, part.name, id=part.id))
            call.arguments += part.arguments
            call.is_whole = part.is_whole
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
        if ending.is_closed:
            self._end_call()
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
        self._end_call()
        return True

    def _may_call(self, name: str) -> bool:
        return any(tool.name == name for tool in self._form.allowed_tools)

    def _begin_call(self, name: str) -> None:
        call_id = "".join(secrets.choice(ascii_letters + digits) for _ in range(CALL_ID_CHARS))
        self._parts.calls.append(CallPart(self._num_calls, name, id=call_id))
        self._num_calls += 1

    def _end_call(self) -> None:
        self._parts.calls[-1].is_whole = True
        self._num_whole_calls += 1

    def _add_arguments(self, text: str) -> None:
        if self._parts.calls:
            self._parts.calls[-1].arguments += text
        elif text:
            self._parts.calls.append(CallPart(self._num_calls - 1, None, text))

    def _add_reasoning(self, text: str) -> None:
        self._parts.reasoning += text

    def _add_content(self, text: str) -> None:
        self._parts.content += text


class TextReader:
    """Lets a parser be written from top to bottom, though its text arrives in pieces."""

    def __init__(self) -> None:
        self.unread = ""
        self.has_ended = False

    def take(self, count: int) -> str:
        taken, self.unread = self.unread[:count], self.unread[count:]
        return taken

    def more(self) -> Waiting[bool]:
        """False if no more text will come."""
        if self.has_ended:
            return False
        yield
        return True

    def sees(self, word: str) -> Waiting[bool]:
        """Whether `word` comes next, after any whitespace."""
        while not (text := self.unread.lstrip()).startswith(word):
            if not word.startswith(text) or not (yield from self.more()):
                return False
        return True

    def accept(self, word: str) -> Waiting[bool]:
        """The same, and if it does come, reads past it."""
        if found := (yield from self.sees(word)):
            self.unread = self.unread.lstrip().removeprefix(word)
        return found

    def skip(self, characters: str) -> Waiting[None]:
        self.unread = self.unread.lstrip(characters)
        while not self.unread and (yield from self.more()):
            self.unread = self.unread.lstrip(characters)

    def copy_until(self, marker: str, write: Callable[[str], None]) -> Waiting[str]:
        """Returns the marker with the whitespace before it, neither of which is written, or "" if it never comes."""
        while (start := self.unread.find(marker)) < 0:
            begun = next(size for size in reversed(range(len(marker))) if self.unread.endswith(marker[:size]))
            write(self.take(len(self.unread[: len(self.unread) - begun].rstrip())))
            if not (yield from self.more()):
                write(self.take(len(self.unread)))
                return ""
        end = len(text := self.unread[:start].rstrip())
        write(text)
        return self.take(start + len(marker))[end:]

    def copy_json(self, ending: "JsonEnd", write: Callable[[str], None]) -> Waiting[bool]:
        """False if the text ends before the object does."""
        while (end := ending.find(self.unread)) is None:
            write(self.take(len(self.unread)))
            if not (yield from self.more()):
                return False
        write(self.take(end))
        return True

    def copy_rest(self, write: Callable[[str], None]) -> Waiting[None]:
        write(self.take(len(self.unread)))
        while (yield from self.more()):
            write(self.take(len(self.unread)))


class JsonEnd:
    """Finds where an object ends by counting brackets. A tag outside a string ends it too, as models drop braces."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._in_string = False
        self._position = 0
        self._escaped_position = -1

    @property
    def is_closed(self) -> bool:
        """Whether the object ended with its own bracket."""
        return self._depth == 0

    def find(self, piece: str) -> int | None:
        """Takes the object's text piece by piece. Gives how much of the last piece belongs to it."""
        for match in _STRUCTURE.finditer(piece):
            character, position = match[0], self._position + match.start()
            if position == self._escaped_position:
                continue
            if character == "\\":
                self._escaped_position = position + 1
            elif character == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                if character == "<":
                    return match.start()
                self._depth += 1 if character in "{[" else -1
                if self._depth == 0:
                    return match.end()
        self._position += len(piece)
        return None
