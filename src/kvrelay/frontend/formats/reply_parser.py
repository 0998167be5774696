"""Takes a chat reply apart into reasoning, content and tool calls, as it arrives."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import regex

from kvrelay.frontend.formats.call_parser import CallParser
from kvrelay.frontend.formats.call_parser import CallPart as CallPart
from kvrelay.frontend.formats.reply_format import ReplyFormat
from kvrelay.frontend.formats.spelling import Channels
from kvrelay.frontend.formats.text_reader import TextReader, Waiting, loosely

_HEADER = regex.compile(r"(?: to=|<\|channel\|>)(?s:.){0,512}?<\|message\|>")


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
        self._thought, self._newlines = form.thought, form.dialect.newlines
        self._parts = ParsedDelta()
        self._text = TextReader()
        self._calls = CallParser(form, self._text, self._add_call_part, self._add_content)
        self._reading = self._read_reply()

    @property
    def made_calls(self) -> bool:
        return 0 < self._calls.num_calls == self._calls.num_whole_calls

    def feed(self, text: str, *, is_last: bool, was_cut: bool = False) -> None:
        """`was_cut` says that the reply ends at a limit, and not where the model chose to stop."""
        self._text.unread += text
        self._text.has_ended, self._text.was_cut = is_last, was_cut
        next(self._reading, None)

    def take(self) -> ParsedDelta:
        """What has become certain since the last call."""
        parts, self._parts = self._parts, ParsedDelta()
        return parts

    def _read_reply(self) -> Waiting[None]:
        if self._form.thinking != "no":
            channels = self._thought.channels
            yield from self._read_messages(channels) if channels else self._read_thought()
        if self._form.allowed_tools:
            yield from self._read_calls()
        yield from self._text.copy_rest(self._add_content)

    def _read_thought(self) -> Waiting[None]:
        if (yield from self._text.accept(loosely(self._thought.opening))) or self.is_reasoning:
            self.is_reasoning = True
            yield from self._text.skip("\n", self._newlines.before_thought)
            end = yield from self._text.copy_until(
                self._thought.closing, self._add_reasoning, self._newlines.after_thought
            )
            self._text.take(end or 0)
            self.is_reasoning = False
            yield from self._text.skip("\n", self._newlines.before_content)

    def _read_calls(self) -> Waiting[None]:
        calls, newlines = self._form.calls, self._newlines.before_calls
        if not calls.follows_prose:
            while not self._calls.is_lost and (yield from self._calls.read_calls()):
                pass
            return
        while not self._calls.is_lost and (
            end := (yield from self._text.copy_until(calls.trigger, self._add_content, newlines))
        ):
            if not (yield from self._calls.read_calls()):
                self._add_content(self._text.take(end))

    def _read_messages(self, channels: Channels) -> Waiting[None]:
        start = regex.compile(channels.header)
        while found := (yield from self._text.accept(start)):
            recipient = regex.search(channels.recipient, header := found["header"])
            if not (recipient and (yield from self._calls.read_body(recipient[1], header))):
                self.is_reasoning = channels.thought_sign in header
                yield from self._text.copy_until(
                    channels.end, self._add_reasoning if self.is_reasoning else self._add_content
                )
                self.is_reasoning = False
            yield from self._text.accept(loosely(channels.end))
        if self._text.has_ended and self._text.unread.startswith("<|") and start.match(self._text.unread, partial=True):
            self._text.take(len(self._text.unread))  # the reply ended within a header

    def _add_call_part(self, part: CallPart) -> None:
        calls = self._parts.calls
        if calls and calls[-1].index == part.index:
            calls[-1].arguments += part.arguments
            calls[-1].is_whole = part.is_whole
        else:
            calls.append(part)

    def _add_reasoning(self, text: str) -> None:
        self._parts.reasoning += text

    def _add_content(self, text: str) -> None:
        self._parts.content += text
