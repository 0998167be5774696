"""What the Responses and Messages APIs have in common."""

import json

import pytest

from tests.support.apis import ASK_WEATHER, CITY, WEATHER, ApiServer
from tests.support.real_templates import real_template, save_small_tokenizer
from tests.support.servers import QUESTION
from tests.support.templates import HERMES, save_tokenizer

BODIES = {"/v1/responses": {"input": QUESTION}, "/v1/messages": {"messages": QUESTION, "max_tokens": 99}}
ANTHROPICS_TOOLS = [{"name": "weather", "input_schema": CITY}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    return ApiServer(save_tokenizer(tmp_path_factory.mktemp("hermes"), HERMES, "added"))


def blocks(message):
    return [block.text if block.type == "text" else block.input for block in message.content]


def test_text_that_follows_a_call_does_not_break_it(tmp_path):
    """Between tags, an argument is known to have ended only once the text after its call has been seen."""
    server = ApiServer(save_small_tokenizer(tmp_path, real_template("qwen3_coder")))
    call = "<tool_call>\n<function=weather>\n<parameter=city>\n{}\n</parameter>\n</function>\n</tool_call>"
    words = f"{call.format('Bern')}\nAnd:\n\n{call.format('Rome')}\nOne moment."
    expected = [{"city": "Bern"}, "And:", {"city": "Rome"}, "One moment."]

    assert blocks(server.message(words, tools=ANTHROPICS_TOOLS)) == expected
    output = server.respond(words, tools=[{"type": "function", **WEATHER}]).output
    assert {item.status for item in output} == {"completed"}
    assert [
        item.content[0].text if item.type == "message" else json.loads(item.arguments) for item in output
    ] == expected


def test_text_that_was_held_for_a_stop_string_takes_no_part_of_a_call_that_is_cut(server):
    begun = "So:\n" + ASK_WEATHER.partition("rich")[0]
    fields = {"tools": ANTHROPICS_TOOLS, "stop_sequences": [":)"], "max_tokens": len(server.tokens(begun))}
    assert blocks(server.message(begun + " and on", **fields)) == ["So", {"INVALID_JSON": '{"city": "Zü'}, ":"]


@pytest.mark.parametrize("path", BODIES)
def test_sampling_fields_mean_what_they_do_in_a_chat(server, path):
    fields = {"frequency_penalty": 0.5, "repetition_penalty": 1.5, "min_p": 0.1, "thinking_token_budget": 7}
    server.says("Paris. Or Rome")
    reply = server.http.post(path, json=BODIES[path] | fields | {"stop": "."})
    assert {name: getattr(server.last.params, name) for name in fields} == fields
    assert "Paris" in reply.text and "Rome" not in reply.text


@pytest.mark.parametrize("path", BODIES)
def test_a_field_that_only_a_chat_follows_is_refused_unless_it_asks_for_nothing(server, path):
    for name, asking, harmless in [
        ("n", 2, 1),
        ("logit_bias", {"5": -100}, {}),
        ("response_format", {"type": "json_object"}, {"type": "text"}),
        ("structured_outputs", {"regex": "a"}, None),
        ("documents", [{"text": "a"}], []),
        ("truncate_prompt_tokens", 5, None),
        ("include_reasoning", False, True),
        ("chat_template", "{{ 1 }}", None),
    ]:
        assert server.http.post(path, json=BODIES[path] | {name: asking}).json()["error"]["param"] == name
        assert server.http.post(path, json=BODIES[path] | {name: harmless}).status_code == 200


def test_two_tools_may_not_have_one_name(server):
    reply = server.http.post("/v1/messages", json=BODIES["/v1/messages"] | {"tools": ANTHROPICS_TOOLS * 2})
    assert reply.json()["error"]["message"] == "two tools have the name weather"


def test_the_pieces_of_a_turn_become_one_thought_and_one_text(server):
    thoughts = [{"type": "reasoning", "summary": [{"text": text}]} for text in ("One", "Two")]
    before, after = ({"role": "assistant", "content": text} for text in ("Before", " after"))
    call = {"type": "function_call", "call_id": "a", "name": "weather", "arguments": "{}"}
    server.respond("", [*QUESTION, *thoughts, before, call, after])
    assert "<think>\nOne\nTwo\n</think>\n\nBefore after\n<tool_call>" in server.prompt_text
