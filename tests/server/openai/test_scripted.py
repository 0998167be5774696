"""Tool calls, reasoning, adapters and hand-offs through the SDK, with the model's words given."""

import json

import openai
import pytest
from transformers import AutoTokenizer

from kvrelay.core.request import CachedTokens
from tests.support.scripted import ScriptedServer
from tests.support.servers import MODEL_NAME, QUESTION
from tests.support.templates import HERMES, LLAMA3, save_tokenizer

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Today's", "parameters": CITY}}
STRICT_WEATHER = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
TOOLS = [WEATHER, CLOCK]

THOUGHT = "<think>\nAsk a tool. 🦀\n</think>\n\n"
ASK_WEATHER = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich 🦀"}}\n</tool_call>'
ASK_CLOCK = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
ASK_BADLY = ASK_WEATHER.replace("city", "town")
ASK_BOTH = f"{ASK_WEATHER}\n{ASK_CLOCK}"
BARE_WEATHER = '{"name": "weather", "parameters": {"city": "Bern"}}'


@pytest.fixture(scope="module", params=["text", "added", "special"])
def hermes(request, tmp_path_factory):
    return ScriptedServer(save_tokenizer(tmp_path_factory.mktemp("hermes"), HERMES, request.param))


@pytest.fixture(scope="module")
def llama_folder(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("llama3"), LLAMA3, "special")


@pytest.fixture(scope="module")
def llama3(llama_folder):
    return ScriptedServer(llama_folder)


def summary(reply):
    [choice] = reply.choices
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]
    return getattr(choice.message, "reasoning_content", None), choice.message.content or "", calls, choice.finish_reason


def test_thought_content_and_calls_whole_and_streamed(hermes):
    text = f"{THOUGHT}One moment.\n{ASK_BOTH}"
    whole, joined = hermes.chat(text, tools=TOOLS), hermes.joined_stream(text, tools=TOOLS)
    calls = [("weather", {"city": "Zürich 🦀"}), ("clock", {})]
    assert summary(whole) == summary(joined) == ("Ask a tool. 🦀", "One moment.", calls, "tool_calls")
    assert len({call.id for reply in (whole, joined) for call in reply.choices[0].message.tool_calls}) == 4
    assert hermes.engine.requests[-1].params.grammar is None
    thought = len(hermes.tokens(THOUGHT.rstrip()))
    assert thought - 2 <= whole.usage.completion_tokens_details.reasoning_tokens <= thought


def test_arguments_stream_before_the_call_is_complete(hermes):
    deltas = [chunk.choices[0].delta for chunk in hermes.chat(ASK_WEATHER, tools=TOOLS, stream=True)]
    parts = [call for delta in deltas for call in delta.tool_calls or ()]
    assert len(parts) > 3
    assert [(part.index, part.function.name, part.id) for part in parts[1:]] == [(0, None, None)] * (len(parts) - 1)
    assert not any(delta.content for delta in deltas)


def test_a_call_that_is_cut_off_does_not_finish_as_one(hermes):
    count = len(hermes.tokens(ASK_WEATHER.partition("Z")[0]))
    for text, limit, reason in ((ASK_WEATHER, count, "length"), (ASK_WEATHER.partition("Z")[0], None, "stop")):
        [choice] = hermes.chat(text, tools=TOOLS, max_tokens=limit).choices
        assert (choice.message.tool_calls[0].function.arguments, choice.finish_reason) == ('{"city": "', reason)


def test_the_next_turn_starts_with_the_very_tokens_of_this_one(hermes):
    """So an agent's loop hits the cache."""
    message = hermes.chat(THOUGHT + ASK_BOTH, tools=TOOLS).choices[0].message
    this_turn = hermes.engine.requests[-1].prompt + hermes.engine.script
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "sunny"}
    assert message.content is None
    assert summary(hermes.chat("Sunny.", [*QUESTION, message, result], tools=TOOLS)) == (None, "Sunny.", [], "stop")
    assert hermes.engine.requests[-1].prompt[: len(this_turn)] == this_turn


def test_template_variables_begin_or_prevent_thought(hermes):
    begun = hermes.chat("Hm.\n</think>\n\nParis", extra_body={"chat_template_kwargs": {"must_think": True}})
    assert summary(begun) == ("Hm.", "Paris", [], "stop")
    hermes.chat("Paris", reasoning_effort="none")
    assert hermes.tokenizer.decoder(None)(hermes.engine.requests[-1].prompt).endswith("</think>\n\n")


@pytest.mark.parametrize(
    ("fields", "permitted", "barred"),
    [
        (
            {"tool_choice": "required"},
            [ASK_CLOCK, THOUGHT + ASK_BOTH],
            ["", "Paris", THOUGHT, ASK_BADLY, f"So {ASK_CLOCK}"],
        ),
        ({"tool_choice": "required", "parallel_tool_calls": False}, [ASK_CLOCK], [ASK_BOTH]),
        ({"tool_choice": CLOCK}, [ASK_CLOCK], [ASK_WEATHER, f"{ASK_CLOCK}\n{ASK_CLOCK}"]),
        ({"tool_choice": "none"}, ["a <b> 🦀", f"{THOUGHT}Paris"], [ASK_CLOCK, f"So {ASK_CLOCK}"]),
        ({"parallel_tool_calls": False}, ["Paris", f"So\n{ASK_BADLY}"], [ASK_BOTH]),
        ({"tools": [STRICT_WEATHER, CLOCK]}, ["Paris", f"{THOUGHT}So\n{ASK_BOTH}"], [ASK_BADLY]),
        (
            {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [CLOCK]}}},
            ["Paris", ASK_CLOCK],
            [ASK_WEATHER],
        ),
        ({"response_format": {"type": "json_object"}}, [THOUGHT + '{"a": 1}', "{}", ASK_CLOCK], ["Paris", THOUGHT]),
        (
            {"tools": [], "extra_body": {"guided_regex": "[a-z]+", "chat_template_kwargs": {"must_think": True}}},
            ["Hm.\n</think>\n\nparis"],
            ["paris", "Hm.</think>Paris", "a</think>b</think>c"],
        ),
    ],
    ids=lambda value: ascii(value)[:40] if isinstance(value, dict) else "",
)
def test_what_the_grammar_lets_the_model_write(hermes, fields, permitted, barred):
    hermes.chat("", **{"tools": TOOLS} | fields)
    assert [text for text in permitted + barred if hermes.permits(text)] == permitted


def test_llama_3_calls_and_their_results(llama3, llama_folder):
    expected = (None, "", [("weather", {"city": "Bern"})], "tool_calls")
    assert summary(llama3.joined_stream(f"<|python_tag|>{BARE_WEATHER}", tools=TOOLS)) == expected
    reply = llama3.chat(BARE_WEATHER, tools=TOOLS)
    assert summary(reply) == expected
    assert summary(llama3.chat(BARE_WEATHER)) == (None, BARE_WEATHER, [], "stop")

    result = {"role": "tool", "content": "sunny"}
    llama3.chat("", [*QUESTION, reply.choices[0].message, result], tools=TOOLS)
    called = {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": {"city": "Bern"}}}]}
    assert llama3.engine.requests[-1].prompt == AutoTokenizer.from_pretrained(llama_folder).apply_chat_template(
        [*QUESTION, called, result], tools=TOOLS, add_generation_prompt=True, return_dict=False
    )


def test_llama_3_grammars(llama3):
    texts = [
        BARE_WEATHER,
        f"<|python_tag|>{BARE_WEATHER}",
        BARE_WEATHER.replace("city", "town"),
        '{"name": "Bo"}',
        "Hi",
    ]
    for choice, expected in {"required": [1, 1, 0, 0, 0], "auto": [1, 1, 0, 1, 1], "none": [0, 0, 0, 1, 1]}.items():
        llama3.chat("", tools=[STRICT_WEATHER], tool_choice=choice)
        assert list(map(llama3.permits, texts)) == expected


def test_a_keyword_that_cannot_be_enforced_is_refused_only_in_a_strict_tool(llama3):
    function = {"name": "f", "parameters": {"properties": {"a": {"type": "array", "uniqueItems": True}}}}
    llama3.chat("", tools=[{"type": "function", "function": function}], tool_choice="required")
    assert llama3.permits('{"name": "f", "parameters": {"a": [1]}}')
    with pytest.raises(openai.BadRequestError, match="uniqueItems") as caught:
        llama3.chat("", tools=[{"type": "function", "function": function | {"strict": True}}])
    assert caught.value.param == "tools"


def test_an_adapter_is_chosen_by_model(llama3):
    assert [(card.id, card.parent) for card in llama3.sdk.models.list()] == [(MODEL_NAME, None), ("pirate", MODEL_NAME)]
    assert [llama3.chat("Arr", model=name).model for name in ("pirate", MODEL_NAME)] == ["pirate", MODEL_NAME]
    assert [request.adapter for request in llama3.engine.requests[-2:]] == ["pirate", None]


def test_a_ticket_goes_out_and_comes_back(llama3):
    context_only = {"disaggregated_params": {"request_type": "context_only"}}
    [choice] = llama3.chat("In Paris", n=2, extra_body=context_only).choices
    [chunk] = llama3.chat("In Paris", stream=True, extra_body=context_only)
    expected = {"request_type": "generation_only", "encoded_opaque_state": "the ticket"}
    assert choice.disaggregated_params == chunk.choices[0].disaggregated_params == expected

    reply = llama3.chat("In Paris", n=2, extra_body={"disaggregated_params": expected})
    assert [each.message.content for each in reply.choices] == ["In Paris"] * 2
    assert [(each.hands_off, each.ticket) for each in llama3.engine.requests[-3:]] == [
        (True, None),
        *[(False, "the ticket")] * 2,
    ]
    assert llama3.http.post("/release_handoff", json={"disaggregated_params": expected}).json() == {"status": "ok"}
    assert llama3.engine.released == ["the ticket"]


def test_a_chunks_usage_takes_no_look_at_the_other_choices(llama3, monkeypatch):
    looks = []
    monkeypatch.setattr("kvrelay.server.usage.asdict", lambda cached: looks.append(cached) or {"device": 1})
    llama3.engine.script = [100]
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = list(
        llama3.sdk.completions.create(model=MODEL_NAME, prompt=[[5]] * 20, stream=True, stream_options=options)
    )
    assert [chunk.usage.completion_tokens for chunk in chunks] == [*range(1, 41), 40]
    assert len(looks) <= 21


def test_the_defaults_of_other_servers_clients_ask_for_nothing(llama3):
    defaults = {"no_repeat_ngram_size": 0, "bad": [], "bad_token_ids": [], "length_penalty": 1.0}
    structure = {"json_object": True, "whitespace_pattern": None, "disable_any_whitespace": False}
    llama3.chat("{}", extra_body=defaults | {"kv_transfer_params": {}, "structured_outputs": structure})
    assert llama3.permits("{}")
    llama3.chat("{}", response_format={"type": "json_schema", "json_schema": {"name": "any", "strict": False}})
    assert llama3.permits('{"a": 1}')


def test_a_prompts_cached_tokens_are_those_of_the_choice_that_was_admitted_first(llama3):
    local, pooled = CachedTokens(device=64), CachedTokens(pool=64)
    llama3.engine.cached = [local, CachedTokens(), local, local, local, pooled]

    usage = llama3.sdk.completions.create(model=MODEL_NAME, prompt=[[5] * 65, [6] * 65], n=3).usage

    assert usage.prompt_tokens == 130
    assert usage.prompt_tokens_details.cached_tokens_by_source == {"device": 0, "host": 0, "disk": 0, "pool": 64}
