"""Reasoning, content and tool calls, from text that is cut anywhere."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.frontend.formats import families
from kvrelay.frontend.formats.reply_format import Dialect, ReplyFormat, Tool
from kvrelay.frontend.formats.reply_parser import ReplyParser

TOOLS = (Tool("f"), Tool("g"))
HERMES = ReplyFormat(dialect=Dialect("", families.THINK, families.HERMES), tools=TOOLS, thinking="may_begin")
LLAMA3 = ReplyFormat(dialect=Dialect("", None, families.LLAMA_3), tools=TOOLS)
BEGUN = ReplyFormat(thinking="begun")
TRICKY = r'{"a": ["}", "\"]", "\\"], "b": {"c": "</tool_call>"}}'


def parse(form, pieces):
    parser, reasoning, content, calls = ReplyParser(form), "", "", []
    for count, piece in enumerate(pieces, 1):
        parser.feed(piece, is_last=count == len(pieces))
        parts = parser.take()
        reasoning, content = reasoning + parts.reasoning, content + parts.content
        for part in parts.calls:
            calls += [(part.name, "")] if part.name is not None else []
            calls[part.index] = (calls[part.index][0], calls[part.index][1] + part.arguments)
    return reasoning, content, calls


def tagged(call):
    return f"<tool_call>\n{call}\n</tool_call>"


F, G = '{"name": "f", "arguments": {"x": 1}}', '{"name":"g","arguments":{}}'
F_CALL, G_CALL = ("f", '{"x": 1}'), ("g", "{}")


@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        (HERMES, " a < b <tool \n", ("", " a < b <tool \n", [])),
        (HERMES, "<think>\nhm\n\nso\n</think>\n\n  yes", ("hm\n\nso", "  yes", [])),
        (HERMES, "<think>\n\n</think>\n\nyes", ("", "yes", [])),
        (HERMES, "<think>cut off </thi", ("cut off </thi", "", [])),
        (HERMES, "say <think>a</think>", ("", "say <think>a</think>", [])),
        (BEGUN, "hm</think>yes</think>", ("hm", "yes</think>", [])),
        (BEGUN, "<think>\nhm</think>", ("hm", "", [])),
        (ReplyFormat(), f"<think>a</think>{tagged(F)}", ("", f"<think>a</think>{tagged(F)}", [])),
        (HERMES, f"Wait.\n{tagged(F)}\n{tagged(G)}\n", ("", "Wait.", [F_CALL, G_CALL])),
        (HERMES, f"<think>{tagged(F)}</think>{tagged(G)}", (tagged(F), "", [G_CALL])),
        (HERMES, tagged(f'{{"name": "f", "arguments": {TRICKY}}}'), ("", "", [("f", TRICKY)])),
        (HERMES, tagged('{"arguments": {"x": 1}, "name": "f"}'), ("", "", [F_CALL])),
        (HERMES, tagged('{"name": "g"}'), ("", "", [G_CALL])),
        (HERMES, tagged('{"name": "g", "arguments": "{}"}'), ("", "", [G_CALL])),
        (HERMES, tagged('{"name": "g", "arguments": {}, "id": [7]}'), ("", "", [G_CALL])),
        (HERMES, tagged(F[:-1]) + tagged(G), ("", "", [F_CALL, G_CALL])),
        (HERMES, f"<tool_call>{F}", ("", "", [F_CALL])),
        (HERMES, f"<tool_call>{F[:-3]}", ("", "", [("f", '{"x": ')])),
        *(
            (HERMES, f"a {tagged(bad)} b", ("", f"a {tagged(bad)} b", []))
            for bad in ("f(1)", "{'name'}", '{"name": 3}', '{"name": "h", "arguments": {}}', '{"name": "h"}')
        ),
        (LLAMA3, '{"name": "f", "parameters": {"x": 1}}', ("", "", [F_CALL])),
        (LLAMA3, f"<|python_tag|>{F}; {G}", ("", "", [F_CALL, G_CALL])),
        (LLAMA3, '{"type": "function", "name": "g", "parameters": {}}', ("", "", [G_CALL])),
        *(
            (LLAMA3, text, ("", text, []))
            for text in ('{"name": "Bo", "parameters": {}}', ' {"name": "f"}', f"A {F}", "{")
        ),
    ],
    ids=lambda value: ascii(value)[:40] if isinstance(value, str) else "",
)
def test_every_cut_gives_the_same(form, text, expected):
    assert parse(form, [*text, ""]) == expected
    for cut in range(len(text) + 1):
        assert parse(form, [text[:cut], text[cut:]]) == expected


@pytest.mark.parametrize(
    ("calls", "are_whole"),
    [([F, G], True), ([F[:-1]], True), ([F[:-2]], False), ([F[:-2], G], False), ([G, F[:-3]], False)],
)
def test_arguments_that_a_tag_cuts_short_make_no_finished_call(calls, are_whole):
    parser = ReplyParser(HERMES)
    parser.feed("".join(map(tagged, calls)), is_last=True)
    assert (len(parser.take().calls), parser.made_calls) == (len(calls), are_whole)


FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", F, F[:27], *'{}["\\<, \na']


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.sampled_from([HERMES, LLAMA3, BEGUN]), st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join))
def test_nor_does_the_cut_matter_in_nonsense(form, text):
    assert parse(form, [*text, ""]) == parse(form, [text])


@settings(derandomize=True, deadline=None)
@given(st.dictionaries(st.text(), st.recursive(st.text('"\\{}[]<é\n'), st.lists, max_leaves=4), max_size=3))
def test_any_arguments_come_through(arguments):
    _, content, [(_, written)] = parse(HERMES, tagged(json.dumps({"name": "f", "arguments": arguments})))
    assert (content, json.loads(written)) == ("", arguments)


@pytest.mark.parametrize(
    ("prompt", "begun_reply", "expected"),
    [
        ("user: <think> assistant\n", "", "may_begin"),
        ("assistant\n<think>\n", "", "begun"),
        ("assistant\n<think>\n\n</think>\n\n", "", "no"),
        ("assistant\n<think>so far", "<think>so far", "begun"),
        ("assistant\nso far", "so far", "no"),
    ],
)
def test_where_a_prompt_leaves_the_model(prompt, begun_reply, expected):
    assert Dialect("", families.THINK).thinking_after(prompt, begun_reply) == expected
    assert Dialect("").thinking_after(prompt, begun_reply) == "no"
