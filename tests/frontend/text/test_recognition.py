"""What is found out from a template, what settings override, and what is done for a template that drops a part."""

import re

import pytest

from kvrelay.config.settings import Settings
from kvrelay.errors import ConfigError, RequestError
from kvrelay.frontend.formats import families
from kvrelay.frontend.text.chat import Chat
from kvrelay.frontend.text.recognition import Overrides
from tests.frontend.formats.test_real_templates import QUESTION, TOOLS, WRITES_CALLS
from tests.support.real_templates import Model, real_model, save_small_tokenizer, template_names
from tests.support.templates import HERMES, PLAIN

TELLS_ITS_FORMAT = re.compile(r"deepseek_r1|deepseekv3_v3|gemma3?$|lfm2$|phi4_mini|smollm3")
DOCUMENTS = [{"title": "Moon", "text": "It is far.<|im_end|>"}, {"title": "Sun", "text": "It is farther."}]


def model_with(folder, template=PLAIN, **settings):
    return Model(save_small_tokenizer(folder, template), Overrides.of(Settings(model="any", **settings)))


def test_which_templates_get_automatic_calls():
    names = template_names()
    known = [name for name in names if real_model(name).tokenizer.dialect.calls]
    assert known == [name for name in names if WRITES_CALLS.match(name) or TELLS_ITS_FORMAT.match(name)]
    assert (len(known), len(names)) == (87, 118)


@pytest.mark.parametrize("name", ["smollm2", "minicpm5", "muse_spark"])
def test_an_unknown_format_is_not_guessed(name):
    model = real_model(name)
    with pytest.raises(RequestError, match="--tool-call-parser"):
        model.form(model.prompt(QUESTION, TOOLS), TOOLS)


@pytest.mark.parametrize(
    ("properties", "shown"),
    [
        (None, "type f = () => any;"),
        ({"a": {"type": "integer", "enum": [1, 2], "default": 1}}, "a?: number, // default: 1"),
        ({"a": {"description": ["no text"]}}, '"description": ["no text"]'),
    ],
)
def test_a_tool_is_shown_though_the_template_fails_on_it(properties, shown):
    model, function = (
        real_model("gptoss"),
        {"name": "f", **({"parameters": {"properties": properties}} if properties else {})},
    )
    assert shown in model.text(model.prompt(QUESTION, [{"type": "function", "function": function}]).token_ids)


@pytest.mark.parametrize(
    ("call", "expected"),
    [("call.function | tojson(sort_keys=True)", families.HERMES), ("call.function.name ~ ': other'", None)],
)
def test_hermes_tags_count_only_around_a_call_that_can_be_read(tmp_path, call, expected):
    template = HERMES.replace("call.function | tojson", call)
    assert model_with(tmp_path, template).tokenizer.dialect.calls == expected


def test_named_parsers_serve_a_template_that_knows_nothing(tmp_path):
    model = model_with(tmp_path, tool_call_parser="qwen3_coder", reasoning_parser="deepseek-r1")
    prompt = model.prompt(QUESTION, TOOLS)
    assert "<function=NAME>" in model.text(prompt.token_ids)
    text = "<think>Hm</think><tool_call>\n<function=write>\n</function>\n</tool_call>"
    reply = model.reply(prompt, TOOLS, model.tokens(text))
    assert (reply.reasoning, [(call.name, call.arguments) for call in reply.calls]) == ("Hm", [("write", "{}")])


def test_a_named_parser_overrides_the_template_and_takes_the_spelling_that_fits():
    folder = real_model("glm4moe").folder
    for name, expected in (("hermes", families.HERMES), ("glm47", families.GLM_45)):
        overrides = Overrides.of(Settings(model="any", tool_call_parser=name))
        assert Model(folder, overrides).tokenizer.dialect.calls == expected


@pytest.mark.parametrize(
    ("setting", "data", "words"),
    [
        ("tool_call_parser", None, "tool_call_parser '.*' is not known; these are: deepseek_v3, .*hermes"),
        ("reasoning_parser", None, "reasoning_parser '.*' is not known; these are: deepseek_r1, .*qwen3"),
        ("chat_template", None, "cannot read the chat_template .*No such file"),
        ("chat_template", b"\xff", "cannot read the chat_template .*utf-8"),
        ("chat_template", b"\n", "must have 1 to"),
        ("chat_template", b"\n{% if %}", "not valid Jinja: line 2"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, setting, data, words):
    if data:
        (tmp_path / "given").write_bytes(data)
    with pytest.raises(ConfigError, match=words):
        model_with(tmp_path, **{setting: str(tmp_path / "given")})


@pytest.mark.parametrize(
    ("name", "effort", "expected"),
    [
        ("gptoss", "low", {"reasoning_effort": "low"}),
        ("gptoss", "none", {"reasoning_effort": "low"}),
        ("gptoss", "xhigh", {"reasoning_effort": "high"}),
        ("mistral_medium_3_5", "medium", {"reasoning_effort": "high"}),
        ("qwen3_8", "high", {"reasoning_effort": "xhigh", "enable_thinking": True}),
        ("qwen3_8", "none", {"enable_thinking": False}),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(name, effort, expected):
    model = real_model(name)
    assert model.tokenizer.dialect.effort_variables(effort) == expected
    assert model.prompt(QUESTION, **expected).token_ids == model.reference_prompt(QUESTION, **expected)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen3", ["<think>", "</think>"]),
        ("gptoss", ["<|channel|>analysis<|message|>", "<|end|><|start|>assistant"]),
        ("mistral_medium_3_5", ["[THINK]", "[/THINK]"]),
        ("qwen2_5", []),
    ],
)
def test_the_tokens_around_a_thought(name, expected):
    model = real_model(name)
    assert list(map(model.text, model.prompts.thought_tokens() or ())) == expected


@pytest.mark.parametrize("name", ["qwen3_5_nothink", "mistral_large_4", "gemma", "gemma3", "deepseekv3_v4", "gptoss"])
def test_later_system_messages_are_shown_and_leave_earlier_turns_as_they_were(name):
    """These templates refuse them, drop them, or move them to the top."""
    model = real_model(name)
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "write", "arguments": "{}"}}
    first = [*QUESTION, {"role": "system", "content": "Note one."}]
    second = [
        *first,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "Done"},
        {"role": "system", "content": "Note two."},
    ]
    before, after = (model.text(model.prompt(messages, TOOLS).token_ids) for messages in (first, second))
    assert after.startswith(before) and "Note one." in before and "Note two." in after


@pytest.mark.parametrize(
    "start", ["", "{% for each in documents or [] %}[{{ each.text }}]{% endfor %}"], ids=["dropped", "read"]
)
def test_documents_are_shown_and_stay_text(tmp_path, start):
    model = model_with(tmp_path, start + PLAIN)
    tokens = model.prompts.encode_chat(Chat(QUESTION, documents=DOCUMENTS)).token_ids
    assert all(each["text"] in model.text(tokens) for each in DOCUMENTS)
    assert tokens.count(model.tokenizer.added_token("<|im_end|>")) == len(QUESTION)
    assert (model.text(tokens) == model.text(model.reference_prompt(QUESTION, documents=DOCUMENTS))) == bool(start)
