"""Anthropic's Messages API through its SDK, with the model's words given."""

import anthropic
import pytest

from kvrelay.core.request import CachedTokens
from tests.support.apis import ASK_WEATHER, CITY, THOUGHT, WEATHER, ApiServer, call_of, kept, named_events
from tests.support.servers import MODEL_NAME, QUESTION
from tests.support.templates import HERMES, PLAIN, save_tokenizer

TOOL = {"name": "weather", "description": "Today's", "input_schema": CITY}
CLOCK = {"name": "clock", "input_schema": {"type": "object"}}
THINKING = {"type": "adaptive"}
KEEP = {"cache_control": {"type": "ephemeral"}}
KEEP_LONG = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    return ApiServer(save_tokenizer(tmp_path_factory.mktemp("hermes"), HERMES, "added"))


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def streamed(server, words, **fields):
    server.says(words)
    with server.messages.stream(messages=QUESTION, **{"model": MODEL_NAME, "max_tokens": 500} | fields) as stream:
        return stream.get_final_message()


def summary(message):
    values = {"thinking": "thinking", "text": "text", "tool_use": "input"}
    return [getattr(block, values[block.type]) for block in message.content], message.stop_reason


def test_thought_text_and_calls_whole_and_streamed(server):
    words, fields = f"{THOUGHT}One moment.\n{ASK_WEATHER}\n{call_of('clock')}", {"tools": [TOOL, CLOCK]}
    whole, joined = (
        server.message(words, thinking=THINKING, **fields),
        streamed(server, words, thinking=THINKING, **fields),
    )
    expected = ["Ask a tool. 🦀", "One moment.", {"city": "Zürich 🦀"}, {}], "tool_use"
    assert summary(whole) == summary(joined) == expected
    assert whole.usage.model_dump() == joined.usage.model_dump()
    assert (whole.usage.input_tokens, whole.usage.output_tokens) == (
        len(server.last.prompt),
        len(server.tokens(words)) + 1,
    )


def test_the_order_of_events(server):
    server.says(THOUGHT + ASK_WEATHER)
    body = {"messages": QUESTION, "max_tokens": 99, "stream": True, "tools": [TOOL], "thinking": THINKING}
    events = named_events(server.http.post("/v1/messages", json=body))
    steps = [(each.get("index"), each.get("delta", {}).get("type", each["type"])) for each in events]
    assert list(dict.fromkeys(steps)) == [
        (None, "message_start"),
        *((0, kind) for kind in ("content_block_start", "thinking_delta", "signature_delta", "content_block_stop")),
        *((1, kind) for kind in ("content_block_start", "input_json_delta", "content_block_stop")),
        (None, "message_delta"),
        (None, "message_stop"),
    ]


def test_the_prompt_is_that_of_transformers(server):
    use = {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Bern"}}
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "another provider's"}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [text("sunny")]}
    messages = [
        *QUESTION,
        user(text("Briefly.")),
        {"role": "assistant", "content": [thought, use]},
        user(result, text("And?")),
    ]
    fields = {"system": [text("Be kind."), text("Be brief.")], "tools": [TOOL], "thinking": THINKING}
    server.message("", messages, **fields)
    call = {"function": {"name": "weather", "arguments": {"city": "Bern"}}}
    chat = [
        {"role": "system", "content": "Be kind.\nBe brief."},
        {"role": "user", "content": QUESTION[0]["content"] + "\nBriefly."},
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "content": "sunny"},
        {"role": "user", "content": "And?"},
    ]
    assert server.last.prompt == server.by_transformers(chat, [WEATHER])
    assert server.messages.count_tokens(model=MODEL_NAME, messages=messages, **fields).input_tokens == len(
        server.last.prompt
    )


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_reply_that_is_sent_back_gives_the_very_tokens_of_its_turn(server, display):
    fields = {"tools": [TOOL], "thinking": THINKING | {"display": display}}
    reply = streamed(server, f"{THOUGHT}So.\n{ASK_WEATHER}", **fields)
    this_turn = server.last.prompt + server.engine.script
    assert bool(reply.content[0].thinking) == (display == "summarized")
    result = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": "no such city", "is_error": True}
    server.message("", [*QUESTION, {"role": "assistant", "content": reply.content}, user(result)], **fields)
    assert server.last.prompt[: len(this_turn)] == this_turn
    assert "tool\nThe call failed.\nno such city" in server.prompt_text


@pytest.mark.parametrize("as_blocks", [False, True])
def test_claude_codes_changing_line_is_not_in_the_prompt(server, as_blocks):
    line = "x-anthropic-billing-header: cc_version=2.1; cch=1f0a3;"
    server.message("", system=[text(line), text("Be kind.")] if as_blocks else f"{line}\nBe kind.", thinking=THINKING)
    assert server.last.prompt == server.by_transformers([{"role": "system", "content": "Be kind."}, *QUESTION])
    server.message("", [user(text(line))])
    assert line in server.prompt_text


def test_each_reason_to_stop(server):
    assert summary(server.message("Paris")) == (["Paris"], "end_turn")
    assert summary(server.message("In Paris", max_tokens=1)) == (["In"], "max_tokens")
    assert summary(server.message("In Paris", max_tokens=0)) == ([], "max_tokens")
    stopped = streamed(server, "In Paris. Or", stop_sequences=["."])
    assert (*summary(stopped), stopped.stop_sequence) == (["In Paris"], "stop_sequence", ".")
    full = server.message(" a" * 200, [user(text(" b" * 4000))], max_tokens=8000)
    assert (full.stop_reason, full.usage.input_tokens + full.usage.output_tokens) == (
        "model_context_window_exceeded",
        4096,
    )


def test_a_call_that_is_cut_off_is_not_given_as_whole(server):
    reply = server.message(ASK_WEATHER.partition("Z")[0], tools=[TOOL])
    assert summary(reply) == ([{"INVALID_JSON": '{"city": "'}], "end_turn")


def test_a_last_message_of_the_assistant_is_continued(server):
    assert summary(server.message(" Paris", [*QUESTION, {"role": "assistant", "content": "It is"}]))[0] == [" Paris"]
    assert server.prompt_text.endswith("assistant\nIt is")


def test_thinking_is_off_unless_asked_for_and_has_a_budget(server):
    server.message("")
    assert server.last.prompt == server.by_transformers(QUESTION, enable_thinking=False)
    server.message("", thinking={"type": "enabled", "budget_tokens": 64})
    assert (server.last.prompt, server.last.params.thinking_token_budget) == (server.by_transformers(QUESTION), 64)


def test_a_model_that_cannot_think_answers_all_the_same(tmp_path):
    plain = ApiServer(save_tokenizer(tmp_path, PLAIN))
    fields = {"thinking": {"type": "enabled", "budget_tokens": 64}, "output_config": {"effort": "high"}}
    assert summary(plain.message("Paris", **fields)) == (["Paris"], "end_turn")
    assert plain.respond("Paris", reasoning={"effort": "high"}).output_text == "Paris"


@pytest.mark.parametrize(
    ("fields", "permitted"),
    [
        ({"tool_choice": {"type": "any"}}, [1, 1, 1, 0, 0]),
        ({"tool_choice": {"type": "tool", "name": "clock"}}, [0, 1, 0, 0, 0]),
        ({"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}, [1, 1, 0, 1, 1]),
        ({"tool_choice": {"type": "none"}}, [0, 0, 0, 1, 1]),
        ({"tools": [], "output_config": {"format": {"type": "json_schema", "schema": CITY}}}, [0, 0, 0, 0, 1]),
    ],
)
def test_what_the_grammar_lets_the_model_write(server, fields, permitted):
    server.message("", **{"tools": [TOOL, CLOCK]} | fields)
    texts = [ASK_WEATHER, call_of("clock"), f"{ASK_WEATHER}\n{ASK_WEATHER}", "Paris", '{"city": "Bern"}']
    assert list(map(server.permits, texts)) == permitted


def test_a_deferred_tool_is_shown_where_it_is_found_and_the_prompts_start_stays(server):
    fields = {"tools": [CLOCK, TOOL | {"defer_loading": True}], "thinking": THINKING}
    reply = server.message(call_of("clock"), **fields)
    before = server.prompt_text
    found = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "weather"}]}
    messages = [*QUESTION, {"role": "assistant", "content": reply.content}, user(found)]
    assert summary(server.message(ASK_WEATHER, messages, **fields)) == ([{"city": "Zürich 🦀"}], "tool_use")
    assert ("Today's" in before, "Today's" in server.prompt_text, server.prompt_text.startswith(before)) == (0, 1, 1)

    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}}
    server.message("", [*messages, {"role": "system", "content": [removal]}], **fields)
    assert [server.permits(ASK_WEATHER), server.permits(call_of("clock"))] == [False, True]


def test_documents_and_search_results_are_shown(server):
    document = {"type": "document", "title": "A", "source": {"type": "text", "media_type": "text/plain", "data": "B"}}
    found = {"type": "search_result", "title": "C", "source": "D", "content": [text("E")]}
    server.message("", [user(document, found)])
    assert "user\nA\nB\nC\nD\nE<|im_end|>" in server.prompt_text


def test_cache_control_keeps_just_its_prefix_for_its_time(server):
    rules, story, question = " rule" * 100, " story" * 100, " why" * 100
    server.engine.cached = [CachedTokens(pool=32)]
    usage = server.message("", [user(text(story, **KEEP), text(question))], system=[text(rules, **KEEP_LONG)]).usage
    assert kept(server.last) == [(96, 3600), (192, 300)]
    assert (usage.cache_read_input_tokens, usage.cache_creation_input_tokens) == (32, 160)
    assert usage.cache_creation.model_dump() == {"ephemeral_1h_input_tokens": 64, "ephemeral_5m_input_tokens": 96}
    assert usage.input_tokens == len(server.last.prompt) - 192

    server.message("", [user(text(story), text(question))], **KEEP)
    assert kept(server.last) == [(192, 300)]
    server.message("", [user(text(question))], tools=[TOOL | {"description": rules} | KEEP])
    assert kept(server.last) == [(128, 300)]
    assert server.message("", [user(text(story))]).usage.cache_creation_input_tokens == 0
    assert server.last.retention is None


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": [user(text(" a" * 5000))]}, "prompt is too long"),
        ({"messages": []}, "messages"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"tool_choice": {"type": "tool", "name": "clock"}}, "not among the tools"),
        ({"messages": [user({"type": "image", "source": {"type": "url", "url": "data:,"}})]}, "reads only text"),
        ({"messages": [user({"type": "document", "source": {"type": "base64", "data": ""}})]}, "base64"),
        ({"messages": [user({"type": "tool_use", "id": "a", "name": "b", "input": {}})]}, "tool_use"),
        ({"extra_body": {"context_management": {"edits": [{"type": "compact_20260112"}]}}}, "context_management"),
        ({"extra_body": {"thread": {"type": "continue", "previous_message_id": "a"}}}, "thread"),
        ({"extra_body": {"mcp_servers": [{}]}}, "mcp_servers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_has_anthropics_shape(server, fields, words):
    with pytest.raises(anthropic.BadRequestError, match=words) as caught:
        server.message("", **fields)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_an_unknown_model_or_route(server):
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        server.message("", model="claude")
    assert "has no /v1" in server.http.post("/v1/v1/messages").text
