"""Each format's parser and grammar, on calls that are awkward, broken or cut short."""

import json
import random
from datetime import date
from typing import Literal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher
from pydantic import BaseModel, ConfigDict, Field

from kvrelay.errors import RequestError
from kvrelay.frontend.formats import families
from kvrelay.frontend.formats.families import CALL_FORMATS, GEMMA_4, GLM_45, GLM_47, HARMONY, PYTHONIC, QWEN_XML
from kvrelay.frontend.formats.reply_format import Dialect, ReplyFormat, Tool
from kvrelay.frontend.formats.reply_grammar import reply_grammar
from kvrelay.frontend.formats.reply_parser import ParsedDelta, ReplyParser
from kvrelay.frontend.formats.spelling import TaggedArguments, WrittenCall
from tests.support.real_templates import EOS, Model, save_small_tokenizer

FORMATS = {each: f"{name}{place or ''}" for name, alike in CALL_FORMATS.items() for place, each in enumerate(alike)}
TAGGED = [each for each in FORMATS if isinstance(each.arguments, TaggedArguments)]
TEXT = {"type": "string"}
TOOLS = (Tool("f", {"properties": {"a": TEXT, "b": TEXT}}), Tool("f.g:h"))


def for_each(formats):
    return pytest.mark.parametrize("calls", list(formats), ids=FORMATS.get)


def form_of(calls, tools=TOOLS, **fields):
    thought = families.HARMONY_THOUGHT if calls == HARMONY else families.THINK
    return ReplyFormat(dialect=Dialect("", thought, calls), tools=tools, thinking="may_begin", **fields)


def written(calls, *named_arguments):
    ids = (f"{number:09d}" if calls.client_id == "$id" else str(number) for number in range(9))
    return calls.write([WrittenCall(name, calls.write_arguments(each), next(ids)) for name, each in named_arguments])


def parse(form, pieces, was_cut=False):
    parser, parts = ReplyParser(form), []
    for count, piece in enumerate(pieces, 1):
        parser.feed(piece, is_last=count == len(pieces), was_cut=was_cut and count == len(pieces))
        parts.append(parser.take())
    return ParsedDelta.joined(parts)


def summary(form, text, was_cut=False):
    """The content and the calls, with None for arguments that are not whole. No cut may change anything."""
    whole, in_letters = (parse(form, pieces, was_cut) for pieces in ([text], [*text, ""]))
    first, second = (
        (each.reasoning, each.content, [(call.name, call.arguments, call.is_whole) for call in each.calls])
        for each in (whole, in_letters)
    )
    assert first == second
    return whole.content, [(call.name, json.loads(call.arguments) if call.is_whole else None) for call in whole.calls]


@for_each(FORMATS)
@settings(derandomize=True, max_examples=15, deadline=None)
@given(
    text=st.text(" \n\t\"'\\{}[](),:=<>/é🦀1"), other=st.recursive(st.none() | st.booleans() | st.integers(), st.lists)
)
def test_any_arguments_come_through(calls, text, other):
    made = [("f", {"a": text, "c": other, "d": {"e": [text, 1.5]}}), ("f.g:h", {})][: 1 if calls.between is None else 2]
    assert summary(form_of(calls), written(calls, *made)) == ("", made)


@for_each(FORMATS)
def test_a_call_that_is_cut_anywhere_is_never_whole_with_other_arguments(calls):
    call = ("f", {"a": "one", "b": "two", "c": 123})
    text = written(calls, call)
    found = [summary(form_of(calls), text[:end], was_cut=True)[1] for end in range(len(text) + 1)]
    assert all(each in ([], [("f", None)], [call]) for each in found)
    assert found[-1] == [call]


@for_each(each for each in FORMATS if "$id" not in each.tail)
def test_text_is_passed_on_before_it_ends(calls):
    parser = ReplyParser(form_of(calls))
    parser.feed(written(calls, ("f", {"a": "so far|more"})).partition("|more")[0], is_last=False)
    assert [call.arguments for call in parser.take().calls] == ['{"a": "so far']


@for_each(FORMATS)
@settings(derandomize=True, max_examples=25, deadline=None)
@given(data=st.data())
def test_the_cut_does_not_matter_in_nonsense(calls, data):
    text = written(calls, ("f", {"a": "x\\", "b": "", "c": [1]}), ("f.g:h", {}))
    places = st.integers(0, len(text))
    spans = data.draw(st.lists(st.tuples(places, places), max_size=4))
    summary(form_of(calls), text[: data.draw(places)] + "".join(text[start:end] for start, end in spans))


@pytest.mark.parametrize(
    ("schema", "spelt", "value"),
    [
        *((TEXT, text, text) for text in ("123", "null", "  a\n", "\n\nb", '"a"', "", "True")),
        ({"type": "integer"}, " 123 ", 123),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": ["string", "null"]}, "123", "123"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "None of it", "None of it"),
        ({"anyOf": [TEXT, {"type": "number"}]}, "123", 123),
        ({"anyOf": [TEXT, {"type": "number"}]}, "true", "true"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/name"}, "123", "123"),
        ({"$ref": "#/properties/a"}, "123", 123),
        ({"type": {"no": "type"}}, "a", "a"),
    ],
)
@for_each([QWEN_XML, GLM_47])
def test_the_schema_gives_unquoted_text_its_type(calls, schema, spelt, value):
    form = form_of(calls, [Tool("f", {"properties": {"a": schema}, "$defs": {"name": TEXT}})])
    [(_, arguments)] = summary(form, written(calls, ("f", {"a": spelt})))[1]
    assert json.dumps(arguments) == json.dumps({"a": value})


@for_each(TAGGED)
def test_a_formats_own_tags_in_an_argument_stay_text(calls):
    example = written(calls, ("f", {"a": "1", "b": "2"}), ("f.g:h", {}))
    closing = calls.arguments.text.partition("$value")[2]
    ending = closing + calls.tail + calls.closing
    texts = [f"x{closing}y", f"x{closing}", calls.closing, f"x{ending} y", example, f"Write {example} to call."]
    for text in [*texts, f"x{ending}{written(calls, ('f.g:h', {}))}", example.partition("1")[0]]:
        made = [("f", {"a": text, "b": "last"}), ("f.g:h", {})]
        assert summary(form_of(calls), written(calls, *made)) == ("", made)
    cut = written(calls, ("f", {"a": f"x{ending} and so on"})).partition(" on")[0]
    assert summary(form_of(calls), cut, was_cut=True) == ("", [("f", None)])


@for_each(each for each in FORMATS if each.follows_prose)
def test_no_call_hides_in_a_call_of_an_unknown_tool(calls):
    text = written(calls, ("unknown", {"a": written(calls, ("f.g:h", {}))}))
    assert summary(form_of(calls), text) == (text, [])


@for_each(TAGGED)
def test_an_argument_that_is_given_twice_breaks_the_call(calls):
    text = written(calls, ("f", {"a": "1", "twice": "2"})).replace("twice", "a")
    assert summary(form_of(calls), text)[1] == [("f", None)]


@pytest.mark.parametrize(
    ("calls", "text", "arguments"),
    [
        (QWEN_XML, "<tool_call><function=f><parameter=a>1</parameter></function></tool_call>", {"a": "1"}),
        (QWEN_XML, "<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</tool_call>", {"a": "1"}),
        (GLM_45, "<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>", {"a": "1"}),
        (GLM_47, "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call>", {"a": "1"}),
        (
            PYTHONIC,
            r"""[f(a = 'it\'s\x41\d', c=(1, {'k': None}), d="\ud83e\udd80")]""",
            {"a": "it'sA\\d", "c": [1, {"k": None}], "d": "🦀"},
        ),
        (
            GEMMA_4,
            '<|tool_call>call:f{c:{<|"|>k<|"|>: None}, two words:1}<tool_call|>',
            {"c": {"k": None}, "two words": 1},
        ),
        (families.MISTRAL[1], '[TOOL_CALLS]f[ARGS]{"a": "1"}', {"a": "1"}),
        (families.MISTRAL[2], '[TOOL_CALLS] [{"name": "f", "arguments": {"a": "1"}}]', {"a": "1"}),
        (HARMONY, '<|channel|>analysis to=functions.f code<|message|>{"a": "1"}', {"a": "1"}),
    ],
    ids=lambda value: FORMATS.get(value) if not isinstance(value, str | dict) else "",
)
def test_other_spellings_are_understood(calls, text, arguments):
    assert summary(form_of(calls), text) == ("", [("f", arguments)])


def test_a_models_own_ids_reach_the_client_unless_they_repeat():
    text = written(families.KIMI, ("f", {}), ("f.g:h", {}))
    assert [call.id for call in parse(form_of(families.KIMI), [text]).calls] == ["functions.f:0", "functions.f.g:h:1"]
    text = written(families.MISTRAL[2], ("f", {}), ("f", {})).replace("000000001", "000000000")
    first, second = (call.id for call in parse(form_of(families.MISTRAL[2]), [text]).calls)
    assert (first, len(second), first == second) == ("000000000", 9, False)


class Corner(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    x: int = Field(ge=-5, le=5)
    label: Literal["a", "a b"] = "a"


class Shape(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    name: str = Field(max_length=3)
    code: str = Field("A1", pattern="^[A-C][0-9]$")
    corners: list[Corner] = Field(min_length=1, max_length=2)
    first: Corner | None = None
    size: Literal[1, "big"]
    is_open: bool = False


@pytest.fixture(scope="module", params=[True, False], ids=["tokens", "text"])
def model(request, tmp_path_factory):
    markers = frozenset().union(*(each.markers for each in FORMATS), ["<|end|>", "<|start|>"])
    own = [each for each in markers if "=" not in each and "parameter" not in each and each != "</function>"]
    folder = tmp_path_factory.mktemp("markers")
    return Model(save_small_tokenizer(folder, "<think></think>", has_markers=request.param, more_markers=own))


def matcher_of(model, form):
    return LLMatcher(model.vocabulary, reply_grammar(form, model.tokenizer.added_token))


def random_reply(model, matcher, seed):
    draw, tokens, matcher = random.Random(seed), [], matcher.deep_copy()
    while True:
        allowed = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little").nonzero()[0]
        assert not matcher.is_error(), matcher.get_error()
        if (token := int(draw.choice(allowed))) == EOS:
            return model.text(tokens)
        matcher.consume_token(token)
        tokens.append(token)


@for_each(FORMATS)
def test_whatever_the_grammar_draws_is_parsed_and_follows_the_schema(model, calls):
    tools = [Tool("draw", Shape.model_json_schema(), strict=True), Tool("draw_none")]
    form = form_of(calls, tools, must_call=True)
    matcher = matcher_of(model, ReplyFormat(dialect=form.dialect, tools=tools, must_call=True))
    replies = [parse(form, [random_reply(model, matcher, seed)]) for seed in range(6)]
    assert all(reply.calls and not reply.content and all(call.is_whole for call in reply.calls) for reply in replies)
    made = [call for reply in replies for call in reply.calls]
    assert [Shape.model_validate_json(call.arguments) for call in made if call.name == "draw"]
    assert all(json.loads(call.arguments) == {} for call in made if call.name == "draw_none")


@for_each([QWEN_XML, GLM_47, GEMMA_4, PYTHONIC, CALL_FORMATS["deepseek_v32"][0], families.PHI, families.KIMI])
def test_a_free_choice_has_prose_or_one_call_of_an_allowed_tool(model, calls):
    matcher = matcher_of(model, form_of(calls, (TOOLS[0], Tool("g", allowed=False)), parallel_calls=False))
    call = ("f", {"any": "a < b", "other": [1]})
    good = ["", "a < [b]", written(calls, call), f"<think>Hm</think>\n{written(calls, call)}"]
    good = good[:3] if not calls.follows_prose else [*good, f"So\n\n{good[2]}"]
    bad = [written(calls, call, call), written(calls, ("g", {}))]
    assert [text for text in good + bad if model.permits(matcher, text)] == good


def test_gpt_oss_is_held_to_its_channels(model):
    thought = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
    answer, aside = "<|channel|>final<|message|>Yes", "<|channel|>commentary<|message|>Wait<|end|><|start|>assistant"
    call = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a":"1"}'
    texts = [thought + answer, thought + aside + call, call, thought, "Yes"]
    for fields, expected in [
        ({"parallel_calls": False}, [1, 1, 1, 0, 0]),
        ({"must_call": True}, [0, 0, 1, 0, 0]),
        ({"tools": [Tool("f", allowed=False)]}, [1, 0, 0, 0, 0]),
        ({"answer": 'start: "Yes"'}, [1, 0, 1, 0, 0]),
    ]:
        matcher = matcher_of(model, form_of(HARMONY, **fields))
        assert [model.permits(matcher, text) for text in texts] == expected
    for cut in ("<|end|>", "<|end|><|start|>assistant<|channel|>fin"):
        assert parse(form_of(HARMONY), [f"<|channel|>analysis<|message|>Hm{cut}"]) == ParsedDelta("Hm")
    assert summary(form_of(HARMONY), texts[1]) == ("Wait", [("f", {"a": "1"})])
    assert [parse(form_of(HARMONY), text) for text in (texts[0], "Yes")] == [
        ParsedDelta("Hm", "Yes"),
        ParsedDelta("", "Yes"),
    ]


@for_each([QWEN_XML, GEMMA_4])
def test_unquoted_text_follows_a_format_or_the_strict_tool_is_refused(model, calls):
    def form(schema, strict=True):
        return form_of(calls, [Tool("f", {"properties": {"a": schema}}, strict)], must_call=True)

    matcher = matcher_of(model, form(TEXT | {"format": "date"}))
    assert [model.permits(matcher, written(calls, ("f", {"a": a}))) for a in (str(date.max), "May")] == [True, False]
    for schema, word in (
        (TEXT | {"format": "duration"}, "duration"),
        ({"not": TEXT}, "not"),
        ({"oneOf": [TEXT, TEXT | {"maxLength": 1}]}, "oneOf"),
        ({"maxLength": 4, "anyOf": [TEXT | {"maxLength": 9}]}, "anyOf"),
        ({"$ref": "#/no"}, "ref"),
    ):
        with pytest.raises(RequestError, match=f"cannot enforce .*{word}"):
            matcher_of(model, form(schema))
        assert model.permits(matcher_of(model, form(schema, strict=False)), written(calls, ("f", {"a": "May"})))
