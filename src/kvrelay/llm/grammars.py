"""Grammars for `SamplingParams.grammar`, checked before the engine sees them. Each call may take a while."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import LLMatcher, LLParserLimits

from kvrelay.errors import RequestError

MAX_GRAMMAR_CHARS = 256 * 1024
MAX_COMPLAINT_CHARS = 400

_JSON_OPTIONS = {
    # A model that may write any amount of whitespace sometimes writes nothing else.
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
}


def json_grammar(schema: Mapping[str, Any] | None) -> str:
    """JSON that follows `schema`, or with None, any object."""
    return lark_grammar(f"start: {json_rule(schema)}")


def regex_grammar(pattern: str) -> str:
    _check_size(pattern)
    return _validated(LLMatcher.grammar_from_regex(pattern))


def choice_grammar(choices: Sequence[str]) -> str:
    """Exactly one of these texts."""
    if not choices:
        raise RequestError("grammar", "there must be at least one choice")
    return lark_grammar(f"start: CHOICE\nCHOICE: {' | '.join(map(text_rule, choices))}")


def lark_grammar(text: str) -> str:
    _check_size(text)
    return _validated(LLMatcher.grammar_from_lark(text))


def json_rule(schema: Mapping[str, Any] | None) -> str:
    """A schema, as part of a Lark rule."""
    try:
        whole = {**({"type": "object"} if schema is None else schema), "x-guidance": _JSON_OPTIONS}
        return f"%json {json.dumps(whole, allow_nan=False)}"
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError("grammar", f"the schema is not a JSON object: {error}") from None


def text_rule(text: str) -> str:
    """A literal text, as part of a Lark rule."""
    return json.dumps(text, ensure_ascii=False)


def _check_size(text: str) -> None:
    if len(text) > MAX_GRAMMAR_CHARS:
        raise RequestError("grammar", f"a schema or grammar may have at most {MAX_GRAMMAR_CHARS} characters")


def _validated(grammar: str) -> str:
    if complaint := LLMatcher.validate_grammar(grammar, limits=LLParserLimits(verbose_errors=False)):
        raise RequestError("grammar", f"cannot follow this schema or grammar: {complaint[:MAX_COMPLAINT_CHARS]}")
    return grammar
