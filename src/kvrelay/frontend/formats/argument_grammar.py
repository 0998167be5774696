"""The rule for a call's arguments, from the tool's schema and the format's notation.

Whatever is written as JSON is left to llguidance. For the rest, a keyword that cannot be enforced is refused in a
strict tool, and ignored in any other.
"""

import json
from typing import Any

from kvrelay.errors import RequestError
from kvrelay.frontend.formats.grammars import json_rule
from kvrelay.frontend.formats.lark_writer import ANY_TEXT, ANYTHING, LarkWriter, any_of, regex_rule
from kvrelay.frontend.formats.schemas import TYPES, Schema, cases_of, choices_of, properties_of
from kvrelay.frontend.formats.spelling import LiteralArguments, TaggedArguments, fill, to_json

_ANY_KEY = "/[A-Za-z0-9_.-]{1,64}/"
_PYTHON_TEXT = regex_rule("|".join(rf"""{quote}([^{quote}\\]|\\[\\'"nrt])*{quote}""" for quote in "'\""))
_TEXT_KEYWORDS = {"minLength", "maxLength", "pattern", "format"}
_WORDS = {"boolean": ("true", "false", "True", "False"), "null": ("null", "None")}
_DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "email": r"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)+",
}
_UNENFORCED = {
    "object": ("minProperties", "maxProperties", "patternProperties", "propertyNames", "dependentRequired"),
    "array": ("prefixItems", "contains", "uniqueItems"),
    "any": ("$ref", "allOf", "anyOf", "oneOf", "not", "if", "dependentSchemas"),
}


def arguments_rule(
    lark: LarkWriter, notation: TaggedArguments | LiteralArguments | None, schema: Schema | None, *, strict: bool
) -> str:
    """With a schema of None, any arguments."""
    if notation is None:
        return lark.rule(json_rule(schema, lenient=not strict))
    root = schema or {}
    writer: _Members
    if isinstance(notation, TaggedArguments):
        writer = _Tagged(lark, root, strict, notation)
    else:
        writer = _Literal(lark, root, strict, notation)
    try:
        return lark.rule(any_of(map(writer.members, cases_of(root, root, exact=strict))))
    except RecursionError:
        raise RequestError("grammar", "cannot follow this schema: it is too deep") from None


class _Members:
    """What the notations share. Members come in one order, and undeclared ones only if none is declared."""

    comma = ""
    is_sorted = False

    def __init__(self, lark: LarkWriter, root: Schema, strict: bool) -> None:
        self._lark, self._root, self._strict = lark, root, strict

    def members(self, schema: Schema) -> str:
        self._check(schema, "object")
        listed, extra = schema.get("required"), schema.get("additionalProperties", True)
        required = [name for name in listed if isinstance(name, str)] if isinstance(listed, list) else []
        schemas = {**properties_of(schema), **{name: extra for name in required if name not in properties_of(schema)}}
        if not schemas:
            return '""' if extra is False else self._list(self._member(None, extra), 0, None)
        first, rest = '""', '""'
        for name in reversed(sorted(schemas, key=str.lower) if self.is_sorted else list(schemas)):
            if schemas[name] is not False:
                member, comma = self._lark.rule(self._member(name, schemas[name])), self._lark.text(self.comma)
                first = self._lark.rule(f"{member} {rest}" + ("" if name in required else f" | {first}"))
                rest = self._lark.rule(f"({comma} {member}){'' if name in required else '?'} {rest}")
        return first

    def _member(self, key: str | None, schema: object) -> str:
        raise NotImplementedError

    def _cases(self, schema: object) -> list[Schema]:
        """Each has choices or one type."""
        cases: list[Schema] = []
        for case in cases_of(schema, self._root, exact=self._strict):
            self._check(case, "any")
            if "type" in case and case["type"] not in TYPES:
                self._refuse(f"the type {case['type']!r}")
            is_known = choices_of(case) is not None or case.get("type") in TYPES
            cases += [case] if is_known else [{**case, "type": kind} for kind in TYPES if kind != "integer"]
        return cases

    def _list(self, item: str, at_least: int, at_most: int | None) -> str:
        if at_most == 0:
            return '""'
        item, more = self._lark.rule(item), f"{{{max(at_least - 1, 0)},{'' if at_most is None else at_most - 1}}}"
        rest = "" if at_most == 1 else f"({self._lark.text(self.comma)} {item}){more}"
        return f"({item} {rest}){'' if at_least else '?'}"

    def _json(self, schema: Schema) -> str:
        """References in a part of a schema lead from its root, which therefore goes along."""
        if '"$ref"' in (text := json.dumps(schema)):
            whole = f'{{"$defs": {{"root": {json.dumps(self._root)}}}, "anyOf": [{text}]}}'
            schema = json.loads(whole.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        return self._lark.rule(json_rule(schema, lenient=not self._strict))

    def _words(self, kind: str) -> str:
        return any_of(map(self._lark.text, _WORDS[kind]))

    def _text_through(self, schema: Schema, ending: str) -> str:
        """Text that is not quoted, so that `%json` cannot check it."""
        limits = []
        if "minLength" in schema or "maxLength" in schema:
            limits.append(f"(?s:.{{{_count(schema, 'minLength', 0)},{_count(schema, 'maxLength', '')}}})")
        if isinstance(pattern := schema.get("pattern"), str):
            limits.append(_whole_text_pattern(pattern))
        if (kind := schema.get("format")) is not None:
            limits += [_FORMATS[kind]] if kind in tuple(_FORMATS) else self._refuse(f"the format {kind!r}")
        return self._lark.text_through(ending, " & ".join(map(regex_rule, limits)) or ANY_TEXT)

    def _check(self, schema: Schema, kind: str) -> None:
        for keyword in (*_UNENFORCED[kind], *_UNENFORCED["any"]):
            if schema.get(keyword):
                self._refuse(keyword)

    def _refuse(self, what: str) -> list[str]:
        if self._strict:
            raise RequestError("grammar", f"cannot follow this schema: this model's format cannot enforce {what}")
        return []


class _Tagged(_Members):
    def __init__(self, lark: LarkWriter, root: Schema, strict: bool, notation: TaggedArguments) -> None:
        super().__init__(lark, root, strict)
        self._notation = notation

    def _member(self, key: str | None, schema: object) -> str:
        text_opening, _, closing = self._notation.text.partition("$value")
        other_opening = (self._notation.other or text_opening).partition("$value")[0]
        texts, others = [], []
        for case in self._cases(schema):
            if (choices := choices_of(case)) is not None:
                texts += [self._lark.text(each + closing) for each in choices if isinstance(each, str)]
                others += [self._lark.text(to_json(each) + closing) for each in choices if not isinstance(each, str)]
            elif case["type"] == "string":
                texts.append(self._text_through(case, closing))
            else:
                value = self._words(case["type"]) if case["type"] in _WORDS else self._json(case)
                others.append(f"{value} {self._lark.text(closing)}")
        kinds = ((text_opening, texts), (other_opening, others))
        return any_of(f"{self._opening(layout, key)} {any_of(values)}" for layout, values in kinds if values)

    def _opening(self, layout: str, key: str | None) -> str:
        if key is not None:
            return self._lark.text(fill(layout, key=key))
        before, _, after = layout.partition("$key")
        return f"{self._lark.text(before)} {_ANY_KEY} {self._lark.text(after)}"


class _Literal(_Members):
    def __init__(self, lark: LarkWriter, root: Schema, strict: bool, notation: LiteralArguments) -> None:
        super().__init__(lark, root, strict)
        self._notation = notation
        self.comma, self.is_sorted = notation.comma, notation.raw_quote is not None
        self._names: dict[str, str] = {}

    def _member(self, key: str | None, schema: object) -> str:
        name = _ANY_KEY if key is None else self._lark.text(key)
        return f"{name} {self._lark.text(self._notation.assign)} {self._value(schema)}"

    def _value(self, schema: object) -> str:
        if (known := json.dumps(schema)) not in self._names:
            self._names[known] = name = self._lark.reserve()
            self._lark.define(name, any_of(map(self._case, self._cases(schema))))
        return self._names[known]

    def _case(self, schema: Schema) -> str:
        text, quote = self._lark.text, self._notation.raw_quote
        if (choices := choices_of(schema)) is not None:
            return any_of(text(self._notation.write_value(each)) for each in choices)
        if (kind := schema["type"]) in _WORDS:
            return self._words(kind)
        if quote is None and kind == "string" and not schema.keys() & _TEXT_KEYWORDS:
            return _PYTHON_TEXT
        if quote is None or kind in ("number", "integer"):
            return self._json(schema)
        if kind == "string":
            return f"{text(quote)} {self._text_through(schema, quote)}"
        if kind == "object":
            return f'"{{" {self.members(schema)} "}}"'
        self._check(schema, "array")
        items = self._value(None if "prefixItems" in schema else schema.get("items"))
        return f'"[" {self._list(items, _count(schema, "minItems", 0), _count(schema, "maxItems"))} "]"'


def _count(schema: Schema, keyword: str, default: Any = None) -> Any:
    value = schema.get(keyword)
    return value if type(value) is int and value >= 0 else default


def _whole_text_pattern(pattern: str) -> str:
    """A schema's pattern may match anywhere in the text, unless it is anchored."""
    is_closed = pattern.endswith("$") and not pattern.endswith(r"\$")
    inner = pattern.removeprefix("^")[: -1 if is_closed else None]
    return f"{'' if pattern.startswith('^') else ANYTHING}({inner}){'' if is_closed else ANYTHING}"
