"""OpenAI's Responses API through its SDK, with the model's words given."""

import json

import openai
import pydantic
import pytest

from kvrelay.core.request import CachedTokens
from kvrelay.server.responses.store import ResponseStore, Stored
from tests.support.apis import ASK_WEATHER, CITY, THOUGHT, WEATHER, ApiServer, call_of, kept, named_events
from tests.support.servers import MODEL_NAME, QUESTION
from tests.support.templates import HERMES, save_tokenizer

TOOL = {"type": "function", **WEATHER}
PATCH = {"type": "custom", "name": "patch"}
FILES = {"type": "namespace", "name": "files", "description": "On this disk", "tools": [PATCH, TOOL]}
EDIT = '--- "a"\n+++ b\n'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    return ApiServer(save_tokenizer(tmp_path_factory.mktemp("hermes"), HERMES, "added"))


def streamed(server, words, **fields):
    server.says(words)
    with server.responses.stream(model=MODEL_NAME, input=QUESTION, **fields) as stream:
        return list(stream), stream.get_final_response()


def said(item):
    return item.content[0].text if hasattr(item, "content") else getattr(item, "arguments", None) or item.input


def output_of(call, text="sunny"):
    return {"type": f"{call.type}_output", "call_id": call.call_id, "output": text}


def test_every_kind_of_item_whole_and_streamed(server):
    words = f"{THOUGHT}One moment.\n{ASK_WEATHER}\n{call_of('files__patch', input=EDIT)}"
    whole, (events, joined) = server.respond(words, tools=[TOOL, FILES]), streamed(server, words, tools=[TOOL, FILES])
    texts = ["Ask a tool. 🦀", "One moment.", '{"city": "Zürich 🦀"}', EDIT]
    for response in (whole, joined):
        assert [item.type for item in response.output] == ["reasoning", "message", "function_call", "custom_tool_call"]
        assert (list(map(said, response.output)), response.status) == (texts, "completed")
        assert (response.output[3].namespace, response.output[3].name) == ("files", "patch")
    deltas = [each for each in events if each.type.endswith(".delta")]
    assert ["".join(each.delta for each in deltas if each.item_id == item.id) for item in joined.output] == texts
    assert [each.sequence_number for each in events] == list(range(len(events)))
    assert (whole.usage.input_tokens, whole.usage.output_tokens) == (
        len(server.last.prompt),
        len(server.tokens(words)) + 1,
    )
    assert "On this disk" in server.prompt_text


def test_the_order_of_events(server):
    server.says("In Paris")
    events = named_events(server.http.post("/v1/responses", json={"input": "Where?", "stream": True}))
    assert [each["type"].removeprefix("response.") for each in events] == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("output_text.delta", "output_text.delta", "output_text.done"),
        *("content_part.done", "output_item.done", "completed"),
    ]


def test_the_prompt_is_that_of_transformers(server):
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "Be brief."}]},
        *QUESTION,
        {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"type": "function_call", "call_id": "a", "name": "weather", "arguments": '{"city":"Bern"}'},
        {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_text", "text": "sunny"}]},
    ]
    server.respond("", items, instructions="Be kind.", tools=[TOOL])
    call = {"function": {"name": "weather", "arguments": {"city": "Bern"}}}
    chat = [
        {"role": "system", "content": "Be kind.\nBe brief."},
        *QUESTION,
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "content": "sunny"},
    ]
    assert server.last.prompt == server.by_transformers(chat, [WEATHER])
    counted = server.responses.input_tokens.count(input=items, instructions="Be kind.", tools=[TOOL])
    assert counted.input_tokens == len(server.last.prompt)


WAYS_BACK = {
    "items": lambda response: {"input": [*QUESTION, *response.output]},
    "packed thought": lambda response: {
        "input": [*QUESTION, response.output[0].model_dump(exclude={"content"}), *response.output[1:]]
    },
    "references": lambda response: {"input": [*QUESTION, *({"id": item.id} for item in response.output)]},
    "previous_response_id": lambda response: {"input": [], "previous_response_id": response.id},
}


@pytest.mark.parametrize("way", WAYS_BACK)
def test_a_reply_that_is_sent_back_gives_the_very_tokens_of_its_turn(server, way):
    words = f"{THOUGHT}So.\n{ASK_WEATHER}\n{call_of('files__patch', input=EDIT)}"
    response = server.respond(words, tools=[TOOL, FILES], include=["reasoning.encrypted_content"])
    this_turn, fields = server.last.prompt + server.engine.script, WAYS_BACK[way](response)
    fields["input"] += map(output_of, response.output[2:])
    server.respond("", tools=[TOOL, FILES], **fields)
    assert server.last.prompt[: len(this_turn)] == this_turn


def test_a_chain_outlives_its_first_response_and_leaves_instructions_behind(server):
    first = server.respond("One", "a", instructions="Be kind.", metadata={"k": "v"})
    second = server.respond("Two", "b", previous_response_id=first.id)
    conversation = server.last.conversation_id
    assert server.responses.retrieve(first.id) == first
    server.responses.delete(first.id)
    third = server.respond("", "c", previous_response_id=second.id)
    turns = zip(["user", "assistant"] * 3, ["a", "One", "b", "Two", "c"], strict=False)
    assert server.last.prompt == server.by_transformers([{"role": role, "content": words} for role, words in turns])
    assert server.last.conversation_id == conversation is not None
    with pytest.raises(openai.NotFoundError):
        server.responses.retrieve(first.id)
    page = server.http.get(f"/v1/responses/{third.id}/input_items?limit=2").json()
    rest = server.http.get(f"/v1/responses/{third.id}/input_items?after={page['last_id']}").json()
    assert [item["content"][0]["text"] for item in page["data"] + rest["data"]] == ["c", "Two", "b", "One", "a"]
    assert (page["has_more"], rest["has_more"]) == (True, False)
    assert len(list(server.responses.input_items.list(third.id, limit=2))) == 5


@pytest.mark.parametrize("other", [{}, {"x-cache-salt": "b"}])
def test_only_its_own_salt_finds_a_response(server, other):
    response = server.respond("A secret", extra_body={"cache_salt": "a"})
    for ask in (server.responses.retrieve, server.responses.delete, server.responses.input_items.list):
        with pytest.raises(openai.NotFoundError):
            ask(response.id, extra_headers=other)
    with pytest.raises(openai.BadRequestError, match="Previous response with id"):
        server.respond("", previous_response_id=response.id, extra_headers=other)
    with pytest.raises(openai.NotFoundError):
        server.respond("", [{"id": response.output[0].id}], extra_headers=other)
    assert server.http.post("/stored_items", json={"ids": [response.id]}, headers=other).json() == {"items": {}}
    assert server.responses.retrieve(response.id, extra_query={"cache_salt": "a"}) == response
    server.respond("", previous_response_id=response.id, extra_headers={"x-cache-salt": "a"})
    assert "A secret" in server.prompt_text


def test_store_false_stores_nothing(server):
    response = server.respond("Paris", store=False)
    assert (response.store, server.http.get(f"/v1/responses/{response.id}").status_code) == (False, 404)


def test_the_store_forgets_what_was_used_longest_ago():
    entry = Stored(b"x" * 1000, (), {})
    store = ResponseStore(2 * entry.size)
    for name in "ab":
        assert store.put(None, name, entry)
    store.get(None, "a")
    assert store.put(None, "c", entry)
    assert not store.put(None, "d", Stored(b"x" * 9000, (), {}))
    assert [name for name in "abcd" if store.get(None, name)] == ["a", "c"]


def test_a_reply_that_is_cut_off_is_incomplete(server):
    server.says(ASK_WEATHER)
    count = len(server.tokens(ASK_WEATHER.partition("Z")[0]))
    *events, last = server.responses.create(input="a", tools=[TOOL], max_output_tokens=count, stream=True)
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert [(item.status, item.arguments) for item in last.response.output] == [("incomplete", '{"city": "')]
    assert "response.function_call_arguments.done" not in [each.type for each in events]
    assert server.respond(ASK_WEATHER.partition("Z")[0], tools=[TOOL]).output[0].status == "incomplete"


def test_structured_text(server):
    class Place(pydantic.BaseModel):
        city: str

    server.says('{"city": "Bern"}')
    assert server.responses.parse(input="a", text_format=Place).output_parsed == Place(city="Bern")
    assert [server.permits(each) for each in ('{"city": "Bern"}', "{}", "Bern")] == [True, False, False]


@pytest.mark.parametrize(
    ("choice", "permitted"),
    [
        ("required", [1, 1, 0, 0]),
        ("auto", [1, 1, 0, 1]),
        ("none", [0, 0, 0, 1]),
        ({"type": "custom", "name": "patch"}, [0, 1, 0, 0]),
        ({"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "weather"}]}, [1, 0, 0, 1]),
    ],
)
def test_what_the_grammar_lets_the_model_write(server, choice, permitted):
    digits = PATCH | {"format": {"type": "grammar", "syntax": "regex", "definition": "[0-9]+"}}
    server.respond("", tools=[TOOL, digits], tool_choice=choice)
    texts = [ASK_WEATHER, call_of("patch", input="12"), call_of("patch", input="1a"), "Paris"]
    assert list(map(server.permits, texts)) == permitted


def test_the_fields_about_the_cache(server):
    server.engine.cached = [CachedTokens(pool=32)]
    usage = server.respond("", " a" * 100, prompt_cache_key="k", prompt_cache_retention="24h").usage
    assert (kept(server.last), server.last.conversation_id) == ([(None, 86400)], "k")
    assert (usage.input_tokens_details.cached_tokens, usage.input_tokens_details.cache_write_tokens) == (32, 64)
    marked = {"type": "input_text", "text": " a" * 70, "prompt_cache_breakpoint": {"mode": "explicit"}}
    message = {"role": "user", "content": [marked, {"type": "input_text", "text": " b" * 70}]}
    warmed = server.respond("Paris", [message], prompt_cache_options={"mode": "explicit", "prewarm": True})
    assert (kept(server.last), warmed.output, warmed.status) == ([(64, 1800)], [], "completed")


def test_truncation_leaves_out_the_oldest_turns_and_seldom_moves_its_cut(server):
    def turns(count):
        return [{"role": ("user", "assistant")[n % 2], "content": f"turn {n}:" + " a" * 200} for n in range(count)]

    with pytest.raises(openai.BadRequestError) as caught:
        server.respond("", turns(25))
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")
    for count in (27, 29):
        server.respond("", turns(count), instructions="Be kind.", truncation="auto", max_output_tokens=100)
        kept_turns = turns(count)[12:]
        assert server.last.prompt == server.by_transformers([{"role": "system", "content": "Be kind."}, *kept_turns])


def test_the_search_that_codex_offers_is_left_out(server):
    response = server.respond("", tools=[TOOL, {"type": "web_search", "external_web_access": False}])
    assert [tool.name for tool in response.tools] == ["weather"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"input": [{"type": "computer_call"}]}, "input"),
        ({"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "a"}]}]}, "input"),
        ({"input": [{"id": "a"}, {"id": "a"}]}, "input"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"tools": [TOOL, TOOL]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"top_logprobs": 99}, "top_logprobs"),
        ({"text": {"format": {"type": "json_schema", "name": "a", "schema": CITY | {"type": "town"}}}}, "text"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"metadata": dict.fromkeys(map(str, range(17)), "")}, "metadata"),
    ],
    ids=lambda value: value if isinstance(value, str) else json.dumps(value)[:30],
)
def test_a_refusal_names_its_field(server, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        server.respond("", **fields)
    assert caught.value.param == param
