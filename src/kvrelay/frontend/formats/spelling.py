"""The terms in which a model's way of writing thoughts and calls is described. `families` has the descriptions.

A *layout* is text as the model writes it, with `$slots` for what varies. A grammar follows it to the letter, while the
parser lets its whitespace vary.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import Template
from typing import Any

MARKER = re.compile(r"(｜DSML｜|<｜[^｜<>]+｜>|<[^\s｜<>]+>|\[/?[A-Z_]+\])")
"""What a tokenizer may keep in one piece."""


def to_json(value: object) -> str:
    """As chat templates write it."""
    return json.dumps(value, ensure_ascii=False, default=str)


def fill(layout: str, **slots: str) -> str:
    return Template(layout).safe_substitute(slots)


@dataclass(frozen=True, slots=True)
class Channels:
    """gpt-oss's reply is a row of messages, each with a header that says what it is for."""

    answer: str
    """The header of the content."""
    aside: str
    """The header of content that a call follows."""
    header: str
    """A pattern for the start of any message, with its header as a group."""
    end: str
    thought_sign: str
    recipient: str
    """A pattern that finds a tool's name in a header."""


@dataclass(frozen=True, slots=True)
class ThoughtFormat:
    opening: str
    closing: str
    channels: Channels | None = None
    """With these, `opening` is a header, and `closing` stands between any two messages."""


@dataclass(frozen=True, slots=True)
class TaggedArguments:
    """Each argument stands between tags. Text is not quoted or escaped, and any other value is JSON."""

    text: str
    """A layout with `$key` and `$value`."""
    other: str | None = None
    """For a value that is not text. Without it, only the tool's schema tells `123` from `"123"`."""

    def write(self, arguments: Mapping[str, Any]) -> str:
        return "".join(
            fill(self.text, key=key, value=value)
            if isinstance(value, str)
            else fill(self.other or self.text, key=key, value=to_json(value))
            for key, value in arguments.items()
        )


@dataclass(frozen=True, slots=True)
class LiteralArguments:
    """Arguments as in a programming language: bare keys, and values that nest."""

    assign: str
    comma: str
    raw_quote: str | None = None
    """Stands around text that has no escapes. Keys are then bare and sorted at every depth, as Gemma has them."""

    def write(self, arguments: Mapping[str, Any]) -> str:
        keys = sorted(arguments, key=str.lower) if self.raw_quote else arguments
        return self.comma.join(f"{key}{self.assign}{self.write_value(arguments[key])}" for key in keys)

    def write_value(self, value: object) -> str:
        if self.raw_quote is None:
            return repr(value) if value is None or isinstance(value, bool) else to_json(value)
        if isinstance(value, Mapping):
            return f"{{{self.write(value)}}}"
        if isinstance(value, list):
            return f"[{self.comma.join(map(self.write_value, value))}]"
        return f"{self.raw_quote}{value}{self.raw_quote}" if isinstance(value, str) else to_json(value)


@dataclass(frozen=True, slots=True)
class WrittenCall:
    name: str
    arguments: str
    """In the format's own notation."""
    id: str = ""


@dataclass(frozen=True, slots=True)
class CallFormat:
    """A turn's calls are `opening`, `call`, then `between` and `call` for each further one, and `closing`."""

    opening: str
    call: str
    """A layout with `$name` and `$arguments`, and with `$id` if the model writes one."""
    between: str | None
    """None if a turn has room for one call."""
    closing: str
    arguments: TaggedArguments | LiteralArguments | None = None
    """None for a JSON object."""
    follows_prose: bool = True
    """If not, calls are all of the content or none of it."""
    id_pattern: str = "[A-Za-z0-9]{9}"
    client_id: str = "$id"
    """The layout of the id that the client gets."""
    variants: tuple["CallFormat", ...] = ()
    """What models write in place of their template's spelling. Ids name them by place, so add new ones at the end."""
    sign: str | None = None
    """Gives away a template that spells a call a little otherwise, or cannot write one."""

    @property
    def spellings(self) -> tuple["CallFormat", ...]:
        return (self, *self.variants)

    @property
    def trigger(self) -> str:
        """The start of `opening` that ends prose: up to its first tag's end, or its first bracket."""
        first = re.match(r"\[?[^>\[\]]*[>\[\]]", self.opening)
        return first[0] if first else self.opening

    @property
    def head(self) -> str:
        return self.call.partition("$arguments")[0]

    @property
    def tail(self) -> str:
        return self.call.partition("$arguments")[2]

    @property
    def is_object(self) -> bool:
        """Whether a whole call is a JSON object."""
        return self.call.lstrip().startswith("{")

    @property
    def markers(self) -> frozenset[str]:
        texts = [self.opening, self.call, self.between or "", self.closing]
        if isinstance(self.arguments, TaggedArguments):
            texts += (self.arguments.text, self.arguments.other or "")
        elif self.arguments:
            texts.append(self.arguments.raw_quote or "")
        return frozenset(MARKER.findall(" ".join(texts))).union(*(each.markers for each in self.variants))

    def write_arguments(self, arguments: Mapping[str, Any]) -> str:
        return self.arguments.write(arguments) if self.arguments else to_json(arguments)

    def write(self, calls: Sequence[WrittenCall]) -> str:
        texts = [fill(self.call, name=call.name, arguments=call.arguments, id=call.id) for call in calls]
        between = f"{self.closing}\n{self.opening}" if self.between is None else self.between
        return self.opening + between.join(texts) + self.closing
