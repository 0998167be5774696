"""What a structural tag lets a model write, with its markers as text and as tokens."""

import json

import pytest
from llguidance import LLMatcher

from kvrelay.errors import RequestError
from kvrelay.frontend.formats.grammars import lark_grammar
from kvrelay.frontend.formats.structural_tags import structural_tag_lark
from tests.support.real_templates import Model, save_small_tokenizer

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
JSON = {"type": "json_schema", "json_schema": SCHEMA}
CALL = {"type": "tag", "begin": "<tool_call>f", "content": JSON, "end": "</tool_call>"}
TRIGGERED = {"type": "triggered_tags", "triggers": ["<tool_"], "tags": [CALL]}
THOUGHT = {"type": "tag", "begin": "<think>", "content": {"type": "any_text"}, "end": "</think>"}
GOOD, BAD = '<tool_call>f{"n": 1}</tool_call>', '<tool_call>f{"n": "1"}</tool_call>'


def word(text):
    return {"type": "const_string", "value": text}


def sequence(*elements):
    return {"type": "sequence", "elements": list(elements)}


@pytest.fixture(scope="module", params=[True, False], ids=["tokens", "text"])
def model(request, tmp_path_factory):
    markers = "<think></think><tool_call></tool_call>"
    return Model(save_small_tokenizer(tmp_path_factory.mktemp("tags"), markers, has_markers=request.param))


def permitted(model, tag, texts):
    matcher = LLMatcher(model.vocabulary, lark_grammar(structural_tag_lark(tag, model.tokenizer.added_token)))
    return [text for text in texts if model.permits(matcher, text)]


def test_the_older_form_as_json_text(model):
    structures = [{"begin": f"<function={name}>", "schema": SCHEMA, "end": "</function>"} for name in ("f", "fg")]
    tag = json.dumps({"type": "structural_tag", "structures": structures, "triggers": ["<function="]})
    good = ["", "a < b", 'So <function=fg>{"n": 1}</function> and <function=f>{"n": 2}</function>.']
    assert permitted(model, tag, [*good, '<function=h>{"n": 1}</function>', "<function=f>{}</function>"]) == good


@pytest.mark.parametrize(
    ("part", "good", "bad"),
    [
        (TRIGGERED, ["", f"a {GOOD}{GOOD} b"], [BAD, f"a {GOOD} {BAD}"]),
        (TRIGGERED | {"at_least_one": True}, [f"{GOOD} b {GOOD}"], ["", f"a {GOOD}"]),
        (TRIGGERED | {"stop_after_first": True, "excludes": ["no"]}, ["a", f"a {GOOD}"], [f"{GOOD} b", "a no"]),
        (sequence(THOUGHT, TRIGGERED), [f"<think>a</think>{GOOD}", "<think></think>"], [GOOD, f"<think></think>{BAD}"]),
        (THOUGHT | {"content": TRIGGERED}, [f"<think>a{GOOD}b</think>"], ["<think>a</think>b</think>"]),
        (sequence({"type": "any_text"}, word("A:"), JSON), ['So A:{"n": 1}'], ["So A:{}", "So"]),
        (
            THOUGHT | {"content": {"type": "regex", "pattern": "[^b]*"}, "end": ["</think>", "."]},
            ["<think></think>", "<think>a."],
            ["<think>b."],
        ),
        ({"type": "tags_with_separator", "tags": [CALL], "separator": ", "}, ["", f"{GOOD}, {GOOD}"], [GOOD * 2]),
        ({"type": "or", "elements": [word("a"), {"type": "plus", "content": word("b")}]}, ["a", "bb"], ["", "ab"]),
        ({"type": "repeat", "min": 1, "max": 2, "content": CALL}, [GOOD, GOOD * 2], ["", GOOD * 3]),
        (sequence({"type": "grammar", "grammar": 'root ::= "a" [0-9]'}, word("!")), ["a1!"], ["ab!"]),
        (JSON | {"style": "qwen_xml"}, ["<parameter=n>\n1\n</parameter>\n"], ["<parameter=n>\na\n</parameter>\n"]),
    ],
    ids=lambda value: value["type"] if isinstance(value, dict) else "",
)
def test_each_kind_of_format(model, part, good, bad):
    assert permitted(model, {"format": part}, good + bad) == good


@pytest.mark.parametrize(
    ("tag", "words"),
    [
        ("{", "not valid JSON"),
        ("[]", "needs a format"),
        ({"format": {"type": "dispatch"}}, "'dispatch' is not supported"),
        ({"format": {"type": "any_text", "max_chars": 3}}, "max_chars is not supported"),
        ({"format": TRIGGERED | {"triggers": ["<x"]}}, "none of the triggers"),
        ({"format": TRIGGERED | {"triggers": [""]}}, "triggers must be"),
        ({"format": TRIGGERED | {"tags": [3]}}, "each tag needs"),
        ({"format": {"type": "token", "token": "<nothing>"}}, "added tokens"),
        ({"format": {"type": "repeat", "min": 2, "max": 1, "content": CALL}}, "min <= max"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_tag_is_named(tag, words):
    with pytest.raises(RequestError, match=words):
        structural_tag_lark(tag, lambda text: None)
