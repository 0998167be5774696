"""A reply to a conversation as a stream of events, which every API translates into its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from kvrelay.frontend.formats.reply_parser import CallPart, ParsedDelta
from kvrelay.frontend.generation import Delta, Generation


@dataclass(frozen=True, slots=True)
class Thought:
    text: str


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Call:
    """A call begins. Its `Arguments` follow, and nothing else comes between them."""

    index: int
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class Arguments:
    """A piece of the JSON text of a call's arguments."""

    index: int
    text: str


@dataclass(frozen=True, slots=True)
class CallEnd:
    """The call is whole. One that was cut short or broken has none."""

    index: int


@dataclass(frozen=True, slots=True)
class End:
    reason: Literal["stop", "length", "tool_calls"]
    stop_string: str | None = None


Event = Thought | Text | Call | Arguments | CallEnd | End


def events_of(deltas: Sequence[Delta], generation: Generation) -> Iterator[Event]:
    """Give it each delta once, in order: one at a time, or several to have their texts joined."""
    parts = ParsedDelta.joined([delta.parts for delta in deltas])
    for call in parts.calls:
        if call.name is None:  # it began earlier, so any text here comes after it
            yield from _rest_of(call)
    if parts.reasoning:
        yield Thought(parts.reasoning)
    if parts.content:
        yield Text(parts.content)
    for call in parts.calls:
        if call.id is not None and call.name is not None:
            yield Call(call.index, call.id, call.name)
            yield from _rest_of(call)
    if reason := deltas[-1].finish_reason:
        yield End("tool_calls" if reason == "stop" and generation.made_calls else reason, generation.stop_string)


def _rest_of(call: CallPart) -> Iterator[Event]:
    if call.arguments:
        yield Arguments(call.index, call.arguments)
    if call.is_whole:
        yield CallEnd(call.index)
