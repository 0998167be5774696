"""Grammars from vLLM's `structural_tag`, which is xgrammar's: free text, with parts in it that follow schemas."""

from collections.abc import Mapping, Sequence
from typing import Any

from kvrelay.errors import RequestError
from kvrelay.frontend.formats.argument_grammar import arguments_rule
from kvrelay.frontend.formats.families import QWEN_XML
from kvrelay.frontend.formats.grammars import ebnf_lark, json_rule, parse_schema
from kvrelay.frontend.formats.lark_writer import ANY_TEXT, AddedToken, LarkWriter, any_of, regex_rule, without
from kvrelay.frontend.formats.spelling import MARKER

MAX_REPEATS = 10_000

_REPEATS = {"optional": (0, 1), "plus": (1, -1), "star": (0, -1)}
_UNSUPPORTED_FIELDS = ("any_order", "max_whitespace_cnt", "max_tokens", "max_chars")


def structural_tag_lark(tag: str | Mapping[str, Any], added_token: AddedToken) -> str:
    """`tag` has a `format`, or in the older form, `structures` and `triggers`."""
    lark = LarkWriter(added_token)
    try:
        return lark.lark(_Writer(lark).rule(_format_of(parse_schema(tag) if isinstance(tag, str) else tag)))
    except RecursionError:
        raise _bad("it is too deep") from None


def _format_of(tag: object) -> object:
    match tag:
        case {"format": part} if part is not None:
            return part
        case {"structures": [*structures], "triggers": triggers} if all(isinstance(s, Mapping) for s in structures):
            schemas = (True if each.get("schema") is None else each["schema"] for each in structures)
            contents = ({"type": "json_schema", "json_schema": schema} for schema in schemas)
            tags = [{**each, "content": content} for each, content in zip(structures, contents, strict=True)]
            return {"type": "triggered_tags", "triggers": triggers, "tags": tags}
    raise _bad("it needs a format, or structures and triggers")


class _Writer:
    """A rule takes in the text that ends its part, since free text could not be told from it otherwise."""

    def __init__(self, lark: LarkWriter) -> None:
        self._lark = lark

    def rule(self, part: Any, ending: str = "") -> str:
        if isinstance(part, Mapping) and (field := next(filter(part.get, _UNSUPPORTED_FIELDS), None)):
            raise _bad(f"{field} is not supported")
        match part:
            case {"type": "any_text"}:
                return self._free_text(ending, _texts(part, "excludes"))
            case {"type": "regex", "pattern": str(pattern)} if ending:
                return self._lark.text_through(ending, regex_rule(pattern))
            case {"type": "sequence", "elements": [_, *_] as elements}:
                return self._sequence(elements, ending)
            case {"type": "or", "elements": [_, *_] as elements}:
                return self._lark.rule(any_of(self.rule(each, ending) for each in elements))
            case {"type": "triggered_tags", "tags": [_, *_] as tags}:
                return self._triggered(part, tags, ending)
        return f"{self._closed(part)} {self._lark.words(ending)}"

    def _closed(self, part: Any) -> str:
        """A part whose own end is plain to see."""
        match part:
            case {"type": "const_string", "value": str(text)}:
                return self._lark.words(text)
            case {"type": "regex", "pattern": str(pattern)}:
                return regex_rule(pattern)
            case {"type": "grammar", "grammar": str(grammar)}:
                return self._lark.rule(f"%lark {{\n{ebnf_lark(grammar)}\n}}")
            case {"type": "json_schema" | "qwen_xml_parameter", "json_schema": True | {} as schema}:
                return self._arguments(part, {} if schema is True else schema)
            case {"type": "token", "token": int(token) | str(token)}:
                return self._token(token)
            case {"type": "tags_with_separator", "tags": [_, *_] as tags, "separator": str(separator)}:
                tag = self._lark.rule(any_of(map(self._tag, tags)))
                more = "" if part.get("stop_after_first") else f"({self._lark.words(separator)} {tag})*"
                return f"({tag} {more}){'' if part.get('at_least_one') else '?'}"
            case {"type": "optional" | "plus" | "star" as kind, "content": content}:
                return self._repeated(content, *_REPEATS[kind])
            case {"type": "repeat", "min": int(at_least), "max": int(at_most), "content": content}:
                return self._repeated(content, at_least, at_most)
            case {"type": "tag"}:
                return self._tag(part)
            case {"type": str(kind)}:
                raise _bad(f"a format of the type {kind[:40]!r} is not supported, or lacks one of its fields")
        raise _bad("each format is an object with a type")

    def _sequence(self, elements: Sequence[object], ending: str) -> str:
        rules = []
        for element in reversed(elements):
            match element:
                case {"type": "const_string", "value": str(text)}:
                    ending = text + ending
                case _:
                    rules.append(self.rule(element, ending))
                    ending = ""
        return self._lark.rule(" ".join([self._lark.words(ending), *reversed(rules)]))

    def _tag(self, tag: Any, written: str = "") -> str:
        """`written` is the start of its beginning, which the rule leaves out."""
        match tag:
            case {"begin": str(begin), "content": content, "end": str() | [_, *_] as end}:
                ends = [end] if isinstance(end, str) else _texts(tag, "end")
                return f"{self._lark.words(begin.removeprefix(written))} {any_of(self.rule(content, e) for e in ends)}"
        raise _bad("each tag needs a content or a schema, and texts as its begin and end")

    def _triggered(self, part: Mapping[str, Any], tags: Sequence[Any], ending: str) -> str:
        lark, triggers = self._lark, _texts(part, "triggers")
        first = lark.rule(any_of(map(self._tag, tags)))
        barred = [*triggers, *_texts(part, "excludes"), *filter(None, [ending])]
        starts = [self._trigger_of(tag["begin"], triggers) for tag in tags]
        rules = (
            f"{lark.text_through(s, unless=barred)} {self._tag(tag, s)}" for tag, s in zip(tags, starts, strict=True)
        )
        after_text, rest = lark.rule(any_of(rules)), self._free_text(ending, barred)
        if part.get("stop_after_first"):
            closing = lark.words(ending)
            return f"{first} {closing}" if part.get("at_least_one") else any_of([f"{after_text} {closing}", rest])
        return f"{first if part.get('at_least_one') else ''} {after_text}* {rest}"

    def _trigger_of(self, begin: str, triggers: Sequence[str]) -> str:
        """One that would end inside a token is taken to that token's end."""
        if (trigger := next(filter(begin.startswith, triggers), None)) is None:
            raise _bad(f"the tag {begin[:40]!r} begins with none of the triggers")
        tokens = (each for each in MARKER.finditer(begin) if self._lark.added_token(each[0]) is not None)
        return next((begin[: each.end()] for each in tokens if each.start() < len(trigger) < each.end()), trigger)

    def _free_text(self, ending: str, barred: Sequence[str]) -> str:
        if ending:
            return self._lark.text_through(ending, unless=barred)
        return self._lark.terminal(f"{ANY_TEXT} & {without(barred)}" if barred else ANY_TEXT) + "?"

    def _arguments(self, part: Mapping[str, Any], schema: Mapping[str, Any]) -> str:
        style = "qwen_xml" if part["type"] == "qwen_xml_parameter" else part.get("style", "json")
        if style not in ("json", "qwen_xml") or part.get("excludes"):
            raise _bad("a json_schema takes no excludes, and only the styles json and qwen_xml")
        if style == "json":
            return self._lark.rule(json_rule(schema))
        return arguments_rule(self._lark, QWEN_XML.arguments, schema, strict=True)

    def _token(self, token: int | str) -> str:
        number = self._lark.added_token(token) if isinstance(token, str) else token
        if number is None or number < 0:
            raise _bad(f"{str(token)[:40]!r} is not one of the model's added tokens")
        return f"<[{int(number)}]>"

    def _repeated(self, content: object, at_least: int, at_most: int) -> str:
        """A maximum of -1 is none."""
        if not 0 <= at_least <= (MAX_REPEATS if at_most == -1 else at_most) <= MAX_REPEATS:
            raise _bad(f"a repeat needs 0 <= min <= max <= {MAX_REPEATS}, or a max of -1")
        bounds = f"{at_least:d},{'' if at_most == -1 else int(at_most)}"
        return '""' if at_most == 0 else f"{self._lark.rule(self.rule(content))}{{{bounds}}}"


def _texts(part: Mapping[str, Any], field: str) -> list[str]:
    texts = part.get(field, [])
    if not (isinstance(texts, list) and all(text and isinstance(text, str) for text in texts)):
        raise _bad(f"{field} must be a list of texts that are not empty")
    return texts


def _bad(reason: str) -> RequestError:
    return RequestError("grammar", f"cannot follow this structural tag: {reason}")
