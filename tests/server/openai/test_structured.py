"""Replies that a grammar shapes, from real engines."""

import json
import re
from typing import Annotated, Literal

import openai
import pytest
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, create_model

from kvrelay.errors import OverloadedError, RequestError
from kvrelay.frontend.formats import grammar_trial
from kvrelay.frontend.formats.grammars import MAX_GRAMMAR_CHARS, regex_grammar
from kvrelay.frontend.text.tokenizer import load_tokenizer
from tests.support.schemas import chain_of_refs
from tests.support.servers import MODEL_NAME, QUESTION, cached, chat, complete, sdk


class Capital(BaseModel):
    city: str


class Switch(BaseModel):
    """So few values that even random weights come to its end."""

    model_config = ConfigDict(extra="forbid")
    room: Literal["hall", "küche"]
    level: int = Field(ge=0, le=9)


class Lamps(BaseModel):
    switches: list[Switch] = Field(min_length=2, max_length=2)


def test_the_sdk_parses_a_reply_by_its_schema_cold_and_cached(smol):
    fields = {"model": MODEL_NAME, "messages": QUESTION, "temperature": 0, "extra_body": {"cache_salt": "schema"}}
    cold, warm = (sdk(smol).chat.completions.parse(response_format=Capital, **fields) for _ in range(2))
    assert cold.choices[0].message.parsed == warm.choices[0].message.parsed == Capital(city="Paris")
    assert (cached(cold), cached(warm)["device"] >= 32) == ({}, True)


def test_a_named_function_works_on_a_model_that_knows_no_tools(smol):
    tool = {"type": "function", "function": {"name": "capital", "parameters": Capital.model_json_schema()}}
    [choice] = chat(smol, tools=[tool], tool_choice=tool, max_tokens=60).choices
    [call] = choice.message.tool_calls
    assert (call.function.name, choice.message.content, choice.finish_reason) == ("capital", None, "tool_calls")
    assert json.loads(call.function.arguments)["city"] == "Paris"


def test_random_weights_follow_a_nested_schema_in_every_choice(agent):
    fields = {"model": MODEL_NAME, "messages": QUESTION, "n": 4, "seed": 1, "reasoning_effort": "none"}
    with sdk(agent).chat.completions.stream(response_format=Lamps, **fields) as stream:
        lamps = [choice.message.parsed for choice in stream.get_final_completion().choices]
    assert len({each.model_dump_json() for each in lamps}) > 1


def test_a_tagged_union_as_pydantic_writes_it(agent):
    kinds = [create_model(tag, tag=Literal[tag], __config__=ConfigDict(extra="forbid")) for tag in "ab"]
    union = TypeAdapter(Annotated[kinds[0] | kinds[1], Field(discriminator="tag")])
    assert "oneOf" in union.json_schema()
    reply = complete(agent, "a", 200, temperature=1, n=16, seed=1, guided_json=union.json_schema())
    assert {union.validate_json(choice.text).tag for choice in reply.choices} == {"a", "b"}


def test_a_required_call_comes_after_free_thought(agent, agent_model):
    closing = load_tokenizer(agent_model).added_token("</think>")
    reply = sdk(agent).chat.completions.parse(
        model=MODEL_NAME,
        messages=QUESTION,
        tools=[openai.pydantic_function_tool(Switch)],
        tool_choice="required",
        parallel_tool_calls=False,
        n=4,
        seed=1,
        logit_bias={closing: 10},
        extra_body={"chat_template_kwargs": {"must_think": True}},
    )
    for choice in reply.choices:
        [call] = choice.message.tool_calls
        assert isinstance(call.function.parsed_arguments, Switch)
        assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")
    assert any(getattr(choice.message, "reasoning_content", None) for choice in reply.choices)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_regex": r"\d{3}/[a-c]"}, r"[0-9]{3}/[a-c]"),
        ({"guided_choice": ['sí "🦀"', "no\n"]}, 'sí "🦀"|no\n'),
        ({"guided_json": '{"type": "boolean"}'}, "true|false"),
        ({"guided_grammar": 'root ::= "a" digit\ndigit ::= [0-9]'}, "a[0-9]"),
        ({"structured_outputs": {"grammar": 'start: "(" ("x" | "y") ")"'}}, r"\([xy]\)"),
        ({"structured_outputs": {"json": {"enum": [1, 2]}}}, "1|2"),
        ({"response_format": {"type": "json", "schema": {"const": 3}}}, "3"),
        ({"response_format": {"type": "json_object", "schema": {"const": 4}}}, "4"),
        ({"response_format": {"type": "regex", "regex": "[xy]z"}}, "[xy]z"),
        ({"response_format": {"type": "ebnf", "ebnf": 'root ::= "b" [0-9]'}}, "b[0-9]"),
        ({"response_format": {"type": "json_object"}, "logit_bias": {107: 50, 109: 100}}, r"\{\}"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_other_kinds_of_structure(agent, fields, pattern):
    for choice in complete(agent, "a", 30, ignore_eos=False, temperature=1, n=3, seed=1, **fields).choices:
        assert re.fullmatch(pattern, choice.text)
        assert choice.finish_reason == "stop"


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        ("response_format", {"type": "json_schema"}, "needs json_schema"),
        ("response_format", {"type": "json"}, "needs schema"),
        ("guided_json", {"oneOf": [{"type": "integer"}, {"type": "number"}]}, "may overlap cannot be enforced; use"),
        ("guided_json", {"type": "string", "format": "binary"}, "grammar: Unknown format: binary$"),
        ("response_format", {"type": "json_schema", "json_schema": {"schema": {"type": "thing"}}}, "Invalid type"),
        ("guided_json", {"description": "x" * MAX_GRAMMAR_CHARS}, "more than 262144 characters"),
        ("guided_json", chain_of_refs(6000), "too deep"),  # it overflows the stack of whatever compiles it
        ("guided_json", "{", "not valid JSON"),
        ("guided_regex", "(", "unclosed group"),
        ("guided_choice", [], "at least one"),
        ("guided_grammar", "root ::= (", "GBNF"),
        ("guided_grammar", "start: <no_such_token>", "no_such_token"),
        ("structured_outputs", {}, "needs json"),
        ("structured_outputs", {"json_object": True, "structural_tag": "{}"}, "only one structure"),
        ("structured_outputs", {"json_object": True, "whitespace_pattern": ""}, "whitespace_pattern: choosing"),
        ("structured_outputs", {"json_object": True, "disable_any_whitespace": True}, "whitespace of JSON"),
        ("response_format", {"type": "json_schema", "json_schema": {"type": "object"}}, "belongs in"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_structure_is_named(agent, field, value, words):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        complete(agent, "a", ignore_eos=False, **{field: value})
    assert caught.value.param == field


def test_a_trial_that_is_killed_is_not_held_against_its_grammar(tmp_path, monkeypatch):
    (tmp_path / "killed.py").write_text("import os; os.kill(os.getpid(), 9)")
    with monkeypatch.context() as patch:
        patch.setattr(grammar_trial, "__file__", str(tmp_path / "killed.py"))
        with pytest.raises(OverloadedError, match="signal 9"):
            regex_grammar("killed")
    assert "killed" in regex_grammar("killed")


def test_a_trial_that_runs_out_of_time_is(tmp_path, monkeypatch):
    (tmp_path / "slow.py").write_text(f"import runpy; runpy.run_path({grammar_trial.__file__!r})['main']()\nwhile 1: 0")
    monkeypatch.setattr(grammar_trial, "__file__", str(tmp_path / "slow.py"))
    with pytest.raises(RequestError, match="too large to compile"):
        regex_grammar("slow")
