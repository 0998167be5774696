"""Turns arguments that a model writes in another notation into JSON, as they arrive."""

import ast
import codecs
import warnings
from contextlib import suppress
from functools import cache

import regex
from pydantic_core import from_json

from kvrelay.frontend.formats.schemas import Schema, cases_of, properties_of, type_of, types_of
from kvrelay.frontend.formats.spelling import CallFormat, LiteralArguments, TaggedArguments, to_json
from kvrelay.frontend.formats.text_reader import Match, Pattern, TextReader, Waiting, Write, loosely

MAX_TAGS_AHEAD = 256
MAX_PYTHON_CHARS = 64 * 1024

_WORDS = {"True": "true", "False": "false", "None": "null"}
_NULL = regex.compile("null|None")


class TaggedReader:
    """Reads one call's arguments. Text is not escaped, so a closing tag may be a part of it."""

    def __init__(self, text: TextReader, calls: CallFormat, notation: TaggedArguments, schema: Schema) -> None:
        self._text = text
        self._schema = schema
        self._is_typed = notation.other is not None
        before, _, after = notation.text.partition("$value")
        self._text_opening = loosely(before)
        self._opening = _either(self._text_opening, loosely((notation.other or before).partition("$value")[0]))
        self._closing = after.strip()
        self._newlines = after.index(self._closing)
        self._ending = _either(*(loosely(each) for each in (calls.tail, calls.closing) if each.strip()))
        self._tags = _tags(self._opening, self._closing)
        self._calls_end = loosely(calls.tail + calls.closing)

    def read(self, write: Write) -> Waiting[None]:
        """What it writes is a whole object only if the arguments are whole."""
        keys: set[str] = set()
        write("{")
        while opening := (yield from self._text.accept(self._opening)):
            if (key := opening["key"].strip()) in keys:
                return
            write(f"{', ' if keys else ''}{to_json(key)}: ")
            keys.add(key)
            yield from self._text.skip("\n", self._newlines)
            if not (yield from self._read_value(self._types(key, opening), write)):
                return
        if (yield from self._text.peek(self._ending)):
            write("}")

    def _types(self, key: str, opening: Match) -> set[str]:
        if self._is_typed:
            return {"string"} if self._text_opening.fullmatch(opening[0]) else set()
        declared = (properties_of(case) for case in cases_of(self._schema, self._schema))
        schema = next((each[key] for each in declared if key in each), self._schema.get("additionalProperties"))
        return types_of(schema, self._schema)

    def _read_value(self, types: set[str], write: Write) -> Waiting[bool]:
        may_be_null = "null" in types and (yield from self._text.peek(_NULL))
        if types - {"null"} == {"string"} and not may_be_null:
            write('"')
            is_whole = yield from self._copy_value(lambda text: write(_escaped(text)))
            write('"' if is_whole else "")
            return is_whole
        pieces: list[str] = []
        if is_whole := (yield from self._copy_value(pieces.append)):
            write(_as_json("".join(pieces), types))
        return is_whole

    def _copy_value(self, write: Write) -> Waiting[bool]:
        start = len(self._text.taken)
        holds_opening = False
        while (end := (yield from self._text.copy_until(self._closing, write, self._newlines))) is not None:
            holds_opening |= any(tag["key"] for tag in self._tags.finditer("".join(self._text.taken[start:])))
            start = len(self._text.taken)
            if not (num_chars := (yield from self._text_through(end, holds_opening))):
                self._text.take(end)
                return True
            write(self._text.take(num_chars))
        return False

    def _text_through(self, end: int, holds_opening: bool) -> Waiting[int]:
        """0 if the closing tag that ends at `end` closes the value. If not, how much is surely text.

        It is text if nothing that may follow a value comes next, or if a later closing tag would be left over.
        """
        if not ((yield from self._text.peek(self._opening, end)) or (yield from self._text.peek(self._ending, end))):
            return end
        depth, position = 0, end
        for _ in range(MAX_TAGS_AHEAD):
            if not (tag := (yield from self._text.find(self._tags, position))):
                return end if self._text.was_cut and self._has_prose_after(end) else 0
            if tag["key"] and not holds_opening:
                break
            if (depth := depth + (1 if tag["key"] else -1)) < 0:
                return max(end, tag.start() - self._newlines)
            position = tag.end()
        return 0

    def _has_prose_after(self, end: int) -> bool:
        """It may well be more of the value, whose own end was cut off."""
        closed = self._calls_end.match(self._text.unread, end)
        return closed is not None and self._text.unread[closed.end() :].lstrip()[:1] not in ("", "<")


class LiteralReader:
    """Reads one call's arguments, word by word, up to the bracket that closes them."""

    _QUOTE_OR_ESCAPE = regex.compile(r"""['"\\]""")
    _ESCAPE = regex.compile(r"\\u[dD][89abAB]\w\w\\u\w{4}|\\u(?![dD][89abAB])\w{4}|\\U\w{8}|\\x\w\w|\\[^uUx]")

    def __init__(self, text: TextReader, notation: LiteralArguments) -> None:
        self._text = text
        self._raw_quote = notation.raw_quote
        quote = regex.escape(notation.raw_quote) if notation.raw_quote else "['\"]"
        key = rf"""(?P<key>[^:=,(){{}}\[\]<'"]{{1,256}}+){notation.assign}"""
        word = r"(?P<word>[\w.+-]{1,256}+)(?=\s*+[,)}\]])"
        self._next = regex.compile(rf"\s*+(?:(?P<quote>{quote})|(?P<mark>[,:(){{}}\[\]])|{key}|{word})")

    def read(self, write: Write) -> Waiting[None]:
        """What it writes is a whole object only if the arguments are whole."""
        depth = 0
        write("{")
        while found := (yield from self._text.peek(self._next)):
            mark = found["mark"] or " "
            if (depth := depth + (mark in "({[") - (mark in ")}]")) < 0:
                return write("}")
            self._text.take(found.end())
            if found["quote"]:
                write('"')
                copy = self._copy_raw if self._raw_quote else self._copy_escaped
                if not (yield from copy(found["quote"], lambda text: write(_escaped(text)))):
                    break
                write('"')
            elif found["key"]:
                write(f"{to_json(found['key'].strip())}: ")
            elif found["word"]:
                write(_WORDS.get(found["word"], found["word"]))
            else:
                write({",": ", ", ":": ": ", "(": "[", ")": "]"}.get(mark, mark))
        return None

    def _copy_raw(self, quote: str, write: Write) -> Waiting[bool]:
        end = yield from self._text.copy_until(quote, write)
        return bool(self._text.take(end or 0))

    def _copy_escaped(self, quote: str, write: Write) -> Waiting[bool]:
        while True:
            found = self._QUOTE_OR_ESCAPE.search(self._text.unread)
            write(self._text.take(found.start() if found else len(self._text.unread)))
            if not found:
                if not (yield from self._text.more()):
                    return False
            elif found[0] == quote:
                return bool(self._text.take(1))
            elif escape := (yield from self._text.accept(self._ESCAPE)):
                write(_unescaped(escape[0]))
            else:
                write(self._text.take(1))


@cache
def _either(*patterns: Pattern) -> Pattern:
    return regex.compile("|".join(each.pattern for each in patterns))


@cache
def _tags(opening: Pattern, closing: str) -> Pattern:
    return regex.compile(f"(?=<)(?:{opening.pattern}|{regex.escape(closing)})")


def _escaped(text: str) -> str:
    return to_json(text)[1:-1]


def _unescaped(escape: str) -> str:
    """One of JSON's or Python's. Any other stays as it is written."""
    with suppress(ValueError):
        return str(from_json(f'"{escape}"'))
    with suppress(ValueError):
        if escape[1] in "'avxU":
            return codecs.decode(escape, "unicode_escape").encode().decode()
    return escape


def _as_json(text: str, types: set[str]) -> str:
    """It is a string, unless it spells another value that the schema allows, or the schema allows no string."""
    spelt = _json_spelling(text.strip())
    if spelt is None or ("string" in types and type_of(from_json(spelt)) not in types - {"string"}):
        return to_json(text)
    return spelt


def _json_spelling(text: str) -> str | None:
    """Some templates print values as Python does, and their models have learnt to."""
    for spell in (str, _from_python):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            from_json(spelt := spell(text), allow_inf_nan=False)
            return spelt
    return None


def _from_python(text: str) -> str:
    if not text.startswith(("[", "{")) or len(text) > MAX_PYTHON_CHARS:
        return _WORDS.get(text, "")
    with warnings.catch_warnings(action="ignore"):  # or the model's text would reach the log
        return to_json(ast.literal_eval(text))
