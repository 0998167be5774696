"""Grammars for `SamplingParams.grammar`, in llguidance's dialect of Lark.

A `*_rule` is part of a rule, a `*_lark` is a whole grammar that is not checked yet, and a `*_grammar` is fit for the
engine. Checking a new grammar takes about 0.1 s. Every error is a `RequestError` on the field `grammar`.
"""

import json
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax
from pydantic_core import from_json

from kvrelay.errors import EngineError, OverloadedError, RequestError
from kvrelay.frontend.formats import grammar_trial

MAX_GRAMMAR_CHARS = 256 * 1024
MAX_GBNF_CHARS = 32 * 1024
MAX_COMPLAINT_CHARS = 300
TRIAL_TIMEOUT_S = 30

_WHITESPACE = r" |\n[ \t]{0,40}"
"""Between the parts of JSON. A model that may write any amount sometimes writes nothing else."""
_OWN_DEATHS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGXCPU)
"""How a trial ends that runs out of stack, memory or time. Any other signal says nothing about its grammar."""


def json_grammar(schema: Mapping[str, Any] | None) -> str:
    return lark_grammar(json_lark(schema))


def regex_grammar(pattern: str) -> str:
    return lark_grammar(regex_lark(pattern))


def lark_grammar(text: str, **parts: str) -> str:
    """`text` may refer to each of `parts`, which are whole grammars, as `@name`."""
    _check_text(text + "".join(parts.values()), MAX_GRAMMAR_CHARS)
    named = ({"name": name, "lark_grammar": part} for name, part in parts.items())
    return _tried(json.dumps({"grammars": [{"lark_grammar": text}, *named]}, ensure_ascii=False))


def raw_grammar(text: str) -> str:
    """From Lark, GBNF, or llguidance's own JSON."""
    if not text.lstrip().startswith("{"):
        return lark_grammar(ebnf_lark(text))
    _check_text(text, MAX_GRAMMAR_CHARS)
    return _tried(text)


def json_lark(schema: Mapping[str, Any] | None) -> str:
    """JSON that follows `schema`, or with None, any object."""
    return f"start: {json_rule(schema)}"


def regex_lark(pattern: str) -> str:
    r"""`\d` is an ASCII digit, as a program that reads the reply would expect."""
    _check_text(pattern, MAX_GRAMMAR_CHARS)
    return f"start: /{regex_to_lark(pattern, 'd')}/"


def choice_lark(choices: Sequence[str]) -> str:
    """Exactly one of these texts."""
    if not choices:
        raise RequestError("grammar", "there must be at least one choice")
    _check_text("|".join(choices), MAX_GRAMMAR_CHARS)
    return f"start: CHOICE\nCHOICE: {' | '.join(map(text_rule, choices))}"


def ebnf_lark(text: str) -> str:
    """From Lark itself, or from llama.cpp's GBNF."""
    if "::=" not in text or is_lark_syntax(text[:MAX_GBNF_CHARS]):
        return text
    _check_text(text, MAX_GBNF_CHARS)
    try:
        return gbnf_to_lark(text)
    except Exception as error:  # it raises a bare Exception
        raise RequestError("grammar", f"cannot read this GBNF: {str(error)[:MAX_COMPLAINT_CHARS]}") from None


def parse_schema(text: str) -> Any:
    _check_text(text, MAX_GRAMMAR_CHARS)
    try:
        return from_json(text)
    except ValueError as error:
        raise RequestError("grammar", f"the schema is not valid JSON: {error}") from None


def json_rule(schema: Mapping[str, Any] | None, *, lenient: bool = False) -> str:
    """A keyword that llguidance cannot enforce is an error, or if `lenient`, ignored."""
    try:
        as_any_of = lenient or _unions_are_tagged(schema)
        options = {"whitespace_pattern": _WHITESPACE, "coerce_one_of": as_any_of, "lenient": lenient}
        whole = {**({"type": "object"} if schema is None else schema), "x-guidance": options}
        return f"%json {json.dumps(whole, allow_nan=False, ensure_ascii=False)}"
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError("grammar", f"the schema is not a JSON object: {error}") from None


def text_rule(text: str) -> str:
    return json.dumps(text)


def _unions_are_tagged(schema: object) -> bool:
    """Whether each `oneOf` has a `discriminator`, as pydantic's do. No value then fits two, so it is an `anyOf`."""
    unseen = [schema]
    for _ in range(MAX_GRAMMAR_CHARS):  # a schema with more values is about to be refused
        if not unseen:
            return True
        if isinstance(value := unseen.pop(), Mapping):
            if isinstance(value.get("oneOf"), list) and "discriminator" not in value:
                return False
            unseen += value.values()
        elif isinstance(value, list):
            unseen += value
    return False


def _check_text(text: str, limit: int) -> None:
    if len(text) > limit:
        raise RequestError("grammar", f"this schema or grammar has more than {limit} characters")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError("grammar", "the grammar holds a lone surrogate, which is not a character") from None


def _tried(grammar: str) -> str:
    if not (lock := _lock_for(grammar)).acquire(timeout=TRIAL_TIMEOUT_S):
        raise OverloadedError("cannot check the grammar now; try again later")
    try:
        complaint = _complaint_about(grammar)
    finally:
        lock.release()
    if complaint:
        raise RequestError("grammar", f"cannot follow this schema or grammar: {complaint}")
    return grammar


@lru_cache(maxsize=256)
def _lock_for(grammar: str) -> threading.Lock:
    """Requests that bring one new grammar together would otherwise each start a process to try it."""
    return threading.Lock()


@lru_cache(maxsize=256)
def _complaint_about(grammar: str) -> str:
    command = [sys.executable, "-P", grammar_trial.__file__]
    try:
        trial = subprocess.run(command, input=grammar.encode(), capture_output=True, timeout=TRIAL_TIMEOUT_S)
    except (subprocess.TimeoutExpired, OSError) as error:
        raise OverloadedError("cannot check the grammar now; try again later") from error
    if trial.returncode > 0:
        raise EngineError(f"cannot check the grammar: {trial.stderr.decode(errors='replace')[-MAX_COMPLAINT_CHARS:]}")
    if -trial.returncode in _OWN_DEATHS:
        return "it is too deep or too large to compile"
    if trial.returncode < 0:
        raise OverloadedError(f"the check of the grammar was ended by signal {-trial.returncode}; try again later")
    return _in_clients_terms(trial.stdout.decode())[:MAX_COMPLAINT_CHARS]


def _in_clients_terms(complaint: str) -> str:
    """Of a schema, llguidance quotes the Lark that we made, and may advise an option that no client can set."""
    _, is_of_schema, reason = complaint.partition("failed to compile JSON schema: ")
    if not is_of_schema:
        return complaint
    if reason.startswith("oneOf"):
        return "a oneOf whose cases may overlap cannot be enforced; use anyOf"
    return re.split(r"\n +\d+ \| ", reason)[0]
