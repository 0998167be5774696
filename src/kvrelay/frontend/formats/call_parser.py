"""Reads tool calls in any format that `CallFormat` describes."""

from collections.abc import Callable
from dataclasses import dataclass

import regex

from kvrelay.frontend.formats.argument_parser import LiteralReader, TaggedReader
from kvrelay.frontend.formats.call_ids import Habit, new_call_id
from kvrelay.frontend.formats.json_text import JsonEnd, member_texts, parse_object
from kvrelay.frontend.formats.reply_format import ReplyFormat
from kvrelay.frontend.formats.spelling import CallFormat, LiteralArguments, TaggedArguments, fill
from kvrelay.frontend.formats.text_reader import Match, TextReader, Waiting, Write, loosely

_BRACE = regex.compile(r"\s*+(?=\{)")
_FIRST_COLON = regex.compile(r'\s*+\{\s*+"(?:[^"\\]|\\.){0,256}+":(?P<next>(?s:.))')
_COMMA = regex.compile(r"\s*+(?=,)")


@dataclass(slots=True)
class CallPart:
    index: int
    name: str | None
    """Set on the first part of a call only."""
    arguments: str = ""
    """JSON text, which adds up to an object if the call is whole."""
    id: str | None = None
    """Set with the name. The client must get it unchanged, or the call may be shown otherwise in the next prompt."""
    is_whole: bool = False
    """Set on the last part of a call, unless it was cut short or broken."""


class CallParser:
    """A call of a tool that is not allowed is content, all of it, so that no call can hide in its arguments."""

    def __init__(self, form: ReplyFormat, text: TextReader, add_part: Callable[[CallPart], None], add_content: Write):
        self.num_calls = 0
        self.num_whole_calls = 0
        self.is_lost = False
        """After broken arguments in a notation without escapes, what looks like a call may be a part of them."""
        self._spellings = form.calls.spellings
        self._tools = {tool.name: tool for tool in form.allowed_tools}
        self._text = text
        self._add_part = add_part
        self._add_content = add_content
        self._ids: set[str] = set()
        self._arguments: list[str] = []

    def read_calls(self) -> Waiting[bool]:
        """Reads from a format's opening to its closing. False, with nothing read, if no call comes next."""
        for calls in self._spellings:
            num_before = self.num_calls
            if (yield from self._read_call(calls, calls.opening)):
                while not self.is_lost and calls.between is not None:
                    if not (yield from self._read_call(calls, calls.between)):
                        break
                if self.num_calls > num_before and not self.is_lost:
                    yield from self._text.accept(loosely(calls.closing.strip()))
                    yield from self._text.skip(" \t\r\n" if calls.follows_prose else " \t\r\n;,")
                return True
        return False

    def read_body(self, name: str, header: str) -> Waiting[bool]:
        """For a call whose header has been read. False, with nothing read, if it is no call."""
        if name not in self._tools or not (yield from self._text.accept(_BRACE)):
            return False
        calls = next((each for each in self._spellings if fill(each.head, name=name) == header), self._spellings[0])
        yield from self._stream(calls, name, None)
        return True

    def _read_call(self, calls: CallFormat, lead: str) -> Waiting[bool]:
        head = yield from self._text.peek(loosely(lead + calls.head))
        if head and not calls.arguments and not (yield from self._text.peek(_BRACE, head.end())):
            head = None
        # An id that comes last must be waited for, as the client gets it first.
        if calls.is_object and not (head and head["name"] in self._tools and "$id" not in calls.tail):
            return (yield from self._read_object(calls, lead))
        if not head or not (head["name"] in self._tools or calls.follows_prose):
            return False
        yield from self._read_after_head(calls, head)
        return True

    def _read_after_head(self, calls: CallFormat, head: Match) -> Waiting[None]:
        start = len(self._text.taken)
        self._text.take(head.end())
        if not calls.arguments:
            yield from self._text.accept(_BRACE)
        if (name := head["name"]) in self._tools:
            yield from self._stream(calls, name, head.groupdict().get("id"))
            yield from self._read_tail(calls)
        else:
            yield from self._read_arguments(calls, name, self._arguments.append)
            self._add_content("".join(self._text.taken[start:]))

    def _stream(self, calls: CallFormat, name: str, own_id: str | None) -> Waiting[None]:
        colon = None if calls.arguments else (yield from self._text.peek(_FIRST_COLON))
        self._begin(calls, name, own_id, colon)
        self._end((yield from self._read_arguments(calls, name, self._add_arguments)))

    def _read_arguments(self, calls: CallFormat, name: str, write: Write) -> Waiting[bool]:
        """Whether they are whole. `write` adds to `_arguments`."""
        self._arguments.clear()
        match calls.arguments:
            case TaggedArguments() as notation:
                schema = self._tools[name].parameters if name in self._tools else None
                yield from TaggedReader(self._text, calls, notation, schema or {}).read(write)
            case LiteralArguments() as notation:
                yield from LiteralReader(self._text, notation).read(write)
            case None:
                yield from self._text.copy_json(JsonEnd(), write)
        is_whole = parse_object("".join(self._arguments)) is not None
        self.is_lost = not is_whole and calls.arguments is not None
        return is_whole

    def _read_tail(self, calls: CallFormat) -> Waiting[None]:
        is_closed = yield from self._text.accept(loosely(calls.tail))
        if not is_closed and calls.is_object and (yield from self._text.peek(_COMMA)):
            yield from self._text.copy_json(JsonEnd(depth=1), lambda other_fields: None)

    def _read_object(self, calls: CallFormat, lead: str) -> Waiting[bool]:
        """Reads a call in one piece, so its fields may come in any order or form."""
        begun = yield from self._text.peek(loosely(lead + "{"))
        if not begun or (end := (yield from self._text.find_json_end(begun.end() - 1))) is None:
            return False
        if (call := parse_object(text := self._text.unread[begun.end() - 1 : end])) is None:
            return False
        name, key = call.get("name"), "arguments" if "arguments" in call else "parameters"
        arguments = call.get(key, "{}" if calls.follows_prose else None)
        if not (isinstance(name, str) and name in self._tools and isinstance(arguments, dict | str)):
            return False
        self._text.take(end)
        arguments = arguments if isinstance(arguments, str) else member_texts(text)[key]
        self._begin(calls, name, call.get("id"), _FIRST_COLON.match(arguments))
        self._add_arguments(arguments)
        self._end(parse_object(arguments) is not None)
        return True

    def _begin(self, calls: CallFormat, name: str, own_id: object, colon: Match | None) -> None:
        is_usable = "$id" in calls.call and isinstance(own_id, str) and regex.fullmatch(calls.id_pattern, own_id)
        call_id = fill(calls.client_id, name=name, id=str(own_id))
        if not is_usable or call_id in self._ids:
            is_compact = colon is not None and not colon["next"].isspace()
            call_id = new_call_id(Habit(self._spellings.index(calls), is_compact))
        self._ids.add(call_id)
        self._add_part(CallPart(self.num_calls, name, id=call_id))
        self.num_calls += 1

    def _add_arguments(self, text: str) -> None:
        if text:
            self._arguments.append(text)
            self._add_part(CallPart(self.num_calls - 1, None, text))

    def _end(self, is_whole: bool) -> None:
        if is_whole:
            self._add_part(CallPart(self.num_calls - 1, None, is_whole=True))
            self.num_whole_calls += 1
