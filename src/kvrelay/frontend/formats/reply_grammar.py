"""The grammar that holds a chat reply to its format: free thought, and then tool calls or an answer."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from llguidance import regex_to_lark

from kvrelay.errors import RequestError
from kvrelay.frontend.formats.grammars import json_rule, lark_grammar, text_rule
from kvrelay.frontend.formats.reply_format import (
    CALL_CLOSE,
    CALL_OPEN,
    PYTHON_TAG,
    THINK_CLOSE,
    THINK_OPEN,
    ReplyFormat,
    Tool,
)

AddedToken = Callable[[str], int | None]

_ANYTHING = "(?s:.*)"
_GAP = r"/\n{1,2}/?"
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}

_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_UNENFORCEABLE = re.compile(r"\(\?(<?[=!]|>|P=)|\\[1-9bBkZ]")
"""Lookaround, atomic groups, backreferences and word boundaries."""
_MAPS_OF_SCHEMAS = ("properties", "$defs", "definitions")


def reply_grammar(form: ReplyFormat, added_token: AddedToken) -> str | None:
    """None if the model is free. `added_token` gives the id of a marker that the tokenizer keeps in one piece."""
    restricts_calls = any(tool.strict or not tool.allowed or not form.parallel_calls for tool in form.tools)
    if form.answer is None and not form.must_call and not restricts_calls:
        return None
    try:
        return _grammar(_loosened(form, _without_hard_patterns), added_token)
    except RequestError:
        if not form.must_call or all(tool.strict for tool in form.allowed_tools):
            raise
    return _grammar(_loosened(form, _outline), added_token)


def _grammar(form: ReplyFormat, added_token: AddedToken) -> str:
    lark = _Writer(form, added_token).lark()
    return lark_grammar(lark) if form.answer is None or form.must_call else lark_grammar(lark, answer=form.answer)


class _Writer:
    def __init__(self, form: ReplyFormat, added_token: AddedToken) -> None:
        self._form = form
        self._added_token = added_token
        self._rules: list[str] = []

    def lark(self) -> str:
        start = f"start: {self._thought()} ({self._reply()})"
        return "\n".join([start, *self._rules])

    def _thought(self) -> str:
        if self._form.thinking == "no":
            return ""
        rest = f"{self._text_up_to(THINK_CLOSE, 'THOUGHT')} {_GAP}"
        return rest if self._form.thinking == "begun" else f"({self._marker(THINK_OPEN)} {rest})?"

    def _reply(self) -> str:
        form = self._form
        if form.must_call:
            return self._calls(after_prose=False)
        if form.answer is not None:
            return f"@answer | {self._calls(after_prose=False)}" if form.allowed_tools else "@answer"
        self._rules.append(f"PROSE: {_text_unlike(self._call_pattern())}")
        return f"PROSE? | {self._calls(after_prose=True)}" if form.allowed_tools else "PROSE?"

    def _call_pattern(self) -> str:
        """Any text in which the parser could find a call."""
        if self._form.call_style == "hermes":
            return _ANYTHING + CALL_OPEN + _ANYTHING
        names = "|".join(re.escape(tool.name) for tool in self._form.tools)
        return rf'\s*\{{{_ANYTHING}"name"\s*:\s*"({names})"{_ANYTHING}'

    def _calls(self, *, after_prose: bool) -> str:
        self._rules.append(f"call: {' | '.join(map(self._call, self._form.allowed_tools))}")
        if self._form.call_style == "llama3":  # its template can show only one call in a turn
            return "call" if self._added_token(PYTHON_TAG) is None else f"{self._marker(PYTHON_TAG)}? call"
        opening, rest = self._marker(CALL_OPEN), rf'"\n" call "\n" {self._marker(CALL_CLOSE)}'
        first = self._text_up_to(CALL_OPEN, "PREAMBLE") if after_prose else opening
        return rf'{first} {rest} ("\n" {opening} {rest})*' if self._form.parallel_calls else f"{first} {rest}"

    def _call(self, tool: Tool) -> str:
        key = "arguments" if self._form.call_style == "hermes" else "parameters"
        head = text_rule(f'{{"name": "{tool.name}", "{key}": ')
        is_checked = tool.strict or self._form.must_call
        schema = {**(tool.parameters or _NO_PARAMETERS), "type": "object"} if is_checked else None
        return f'{head} {json_rule(schema, lenient=not tool.strict)} "}}"'

    def _text_up_to(self, marker: str, name: str) -> str:
        text = _text_unlike(_ANYTHING + marker + _ANYTHING)
        if self._added_token(marker) is not None:
            self._rules.append(f"{name}: {text}")
            return f"{name}? {self._marker(marker)}"
        # One terminal for both, since the lexer is greedy and would take the marker's start for more text.
        self._rules.append(f"{name}: ({text}) {text_rule(marker)}")
        return name

    def _marker(self, text: str) -> str:
        token = self._added_token(text)
        return text_rule(text) if token is None else f"<[{token}]>"


def _text_unlike(pattern: str) -> str:
    # The complement alone would also admit bytes that are not UTF-8.
    return f"/{_ANYTHING}/ & ~/{regex_to_lark(pattern)}/"


def _loosened(form: ReplyFormat, loosen: Callable[[Any], Any]) -> ReplyFormat:
    """The schemas of tools that are not strict lose what llguidance cannot enforce."""

    def loose(tool: Tool) -> Tool:
        if tool.strict or not tool.parameters:
            return tool
        return replace(tool, parameters={**loosen(tool.parameters), "type": "object"})

    return replace(form, tools=tuple(map(loose, form.tools))) if form.must_call else form


def _without_hard_patterns(schema: Any) -> Any:
    """All else stays in force."""
    if isinstance(schema, list):
        return list(map(_without_hard_patterns, schema))
    if not isinstance(schema, Mapping):
        return schema
    kept = {}
    for key, value in schema.items():
        if key in _MAPS_OF_SCHEMAS and isinstance(value, Mapping):
            kept[key] = {name: _without_hard_patterns(each) for name, each in value.items()}
        elif key in ("const", "enum"):
            kept[key] = value
        elif not (key == "pattern" and _is_unenforceable(value)):
            kept[key] = _without_hard_patterns(value)
    return kept


def _is_unenforceable(pattern: object) -> bool:
    """An escaped backslash or bracket is a letter like any other."""
    return isinstance(pattern, str) and bool(_UNENFORCEABLE.search(re.sub(r"\\[\\(]", "_", pattern)))


def _outline(schema: object) -> dict[str, Any]:
    """Only names, types and choices, as far as they are well formed. For a schema that does not compile otherwise."""
    if not isinstance(schema, Mapping):
        return {}
    kept: dict[str, Any] = {}
    kinds = schema.get("type")
    if kinds in _TYPES or (isinstance(kinds, list) and kinds and all(kind in _TYPES for kind in kinds)):
        kept["type"] = kinds
    if isinstance(choices := schema.get("enum"), list) and choices:
        return {"enum": choices}  # without the type, which they may contradict
    if isinstance(properties := schema.get("properties"), Mapping):
        kept["properties"] = {name: _outline(each) for name, each in properties.items()}
    if isinstance(required := schema.get("required"), list):
        kept["required"] = [name for name in required if isinstance(name, str)]
    if "items" in schema and "prefixItems" not in schema:  # or it is the schema of only the later items
        kept["items"] = _outline(schema["items"])
    if schema.get("additionalProperties") is False and "patternProperties" not in schema:
        kept["properties"] = {name: {} for name in kept.get("required", ())} | kept.get("properties", {})
        kept["additionalProperties"] = False
    return kept
