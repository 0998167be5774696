"""What an agent's loop needs: its replies are taken back, nothing vanishes, and errors can be told apart."""

import json
from unittest.mock import Mock, patch

import openai
import pytest
from transformers import AutoTokenizer

from kvrelay import LLM, SamplingParams
from kvrelay.bench.cluster import Cluster
from kvrelay.errors import RequestError
from kvrelay.frontend.text.chat import Chat
from tests.server.openai.test_scripted import ASK_WEATHER, BARE_WEATHER, CLOCK, TOOLS, WEATHER, summary
from tests.support import templates
from tests.support.models import reference_tokens, save_tiny_model
from tests.support.scripted import ScriptedServer
from tests.support.servers import MODEL_NAME, QUESTION, cached, chat, complete, start_server
from tests.support.templates import FIRST_WORD, HERMES, LLAMA3, PLAIN, save_sentencepiece, save_tokenizer

SYSTEM = {"role": "system", "content": "Be brief."}
ONE_CALL_WITH_PARTS = (
    "{% for message in messages %}{% if message.tool_calls %}{% set call = message.tool_calls[0].function %}"
    "{{ call.name }}{{ call.arguments.city }}{% endif %}"
    "{% for part in message.content %}{{ '[image]' if part.type == 'image' else part.text }}{% endfor %}{% endfor %}"
)


@pytest.fixture
def serve(tmp_path):
    return lambda template, markers="text": ScriptedServer(save_tokenizer(tmp_path, template, markers))


@pytest.fixture(scope="module")
def hermes_folder(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("hermes"), HERMES, "special")


@pytest.fixture(scope="module")
def hermes(hermes_folder):
    return ScriptedServer(hermes_folder)


def last_prompt(server):
    return server.tokenizer.decoder(None)(server.engine.requests[-1].prompt)


def reference_prompt(folder, messages, **options):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **options)


def results_of(message):
    calls = enumerate(message.tool_calls)
    return [{"role": "tool", "tool_call_id": call.id, "content": f"result {number}"} for number, call in calls]


def called(call_id):
    call = {"id": call_id, "type": "function", "function": {"name": "weather", "arguments": {"city": "Bern"}}}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "content": "result 0"},
    ]


@pytest.mark.parametrize("streams", [False, True])
def test_our_call_ids_suit_a_template_that_wants_nine_characters(serve, tmp_path, streams):
    server = serve(templates.NINE_CHARACTER_IDS)
    ask = server.joined_stream if streams else server.chat
    message = ask(BARE_WEATHER, tools=TOOLS, tool_choice="required").choices[0].message
    server.chat("", [*QUESTION, message, *results_of(message)], tools=TOOLS, tool_choice="none")
    expected = reference_prompt(tmp_path, [*QUESTION, *called(message.tool_calls[0].id)], tools=TOOLS)
    assert server.engine.requests[-1].prompt == expected


def test_longer_ids_from_elsewhere_are_shortened_alike_in_every_turn(serve):
    server, messages = serve(templates.NINE_CHARACTER_IDS), [*QUESTION, *called("call_" + "a1" * 12)]
    server.chat("", messages)
    first = last_prompt(server)
    server.chat("", [*messages, *called("call_" + "b2" * 12)])
    short = first.partition("[CALL ")[2][:9]
    assert (last_prompt(server).startswith(first), last_prompt(server).count(short)) == (True, 2)


def test_a_call_that_was_cut_short_is_taken_back(serve):
    server = serve(templates.NINE_CHARACTER_IDS)
    message = server.chat(BARE_WEATHER[:-4], tools=TOOLS, tool_choice="required").choices[0].message
    server.chat("", [*QUESTION, message, *results_of(message)])
    assert '{"city": "Ber[RESULT' in last_prompt(server)


@pytest.mark.parametrize("guard", ["", "{{ raise_exception('one call') if message.tool_calls | length > 1 }}"])
def test_two_calls_are_taken_back_by_a_template_that_has_room_for_one(serve, guard):
    server = serve(LLAMA3.replace("{%- set function", guard + "{%- set function"))
    message = server.chat(f"{BARE_WEATHER}; {BARE_WEATHER.replace('Bern', 'Rome')}", tools=TOOLS).choices[0].message
    server.chat("", [*QUESTION, message, *reversed(results_of(message))], tools=TOOLS)
    places = [last_prompt(server).find(text) for text in ("Bern", "result 0", "Rome", "result 1")]
    assert places == sorted(places) and places[0] > 0


def test_images_follow_results_that_change_places(tmp_path):
    images = Mock(expand=Mock(return_value=([], ())), frame=str, needs_parts=True)
    with patch("kvrelay.frontend.frontend.load_image_prompter", return_value=images):
        server = ScriptedServer(save_tokenizer(tmp_path, ONE_CALL_WITH_PARTS))
    calls = [{"id": city, "function": {"name": "map", "arguments": {"city": city}}} for city in ("Bern", "Rome")]
    results = [
        {"role": "tool", "tool_call_id": city, "content": [{"type": "image_url", "image_url": f"{city}.png"}]}
        for city in ("Rome", "Bern")
    ]
    server.frontend.prompts.encode_chat(Chat([*QUESTION, {"role": "assistant", "tool_calls": calls}, *results]))
    tokens, sources, _ = images.expand.call_args.args
    assert server.tokenizer.decode(tokens).endswith("mapBern[image]mapRome[image]")
    assert sources == ["Bern.png", "Rome.png"]


@pytest.mark.parametrize(
    "template",
    [
        PLAIN,
        templates.TOOLS_IN_SYSTEM_MESSAGE,
        "{{ raise_exception('no') if messages | selectattr('tool_calls') | list }}" + PLAIN,
    ],
    ids=["plain", "system", "refusing"],
)
def test_a_forced_call_is_taken_back_by_a_template_that_knows_no_calls(serve, template):
    server, fields = serve(template), {"tools": TOOLS, "tool_choice": WEATHER}
    message = server.chat(BARE_WEATHER, **fields).choices[0].message
    this_turn = server.engine.requests[-1].prompt + server.engine.script
    server.chat("", [*QUESTION, message, *results_of(message)], **fields)
    assert server.engine.requests[-1].prompt[: len(this_turn)] == this_turn
    assert "result 0" in last_prompt(server) and "Today's" in last_prompt(server)


@pytest.mark.parametrize("system", [[], [SYSTEM]], ids=["alone", "system"])
def test_tools_reach_a_template_that_reads_them_from_the_system_message(serve, tmp_path, system):
    server = serve(templates.TOOLS_IN_SYSTEM_MESSAGE)
    server.chat("", [*system, *QUESTION], tools=TOOLS, tool_choice="required")
    first = {"role": "system", "content": "", **(system[0] if system else {})}
    first["tools"] = json.dumps([tool["function"] for tool in TOOLS])
    expected = reference_prompt(tmp_path, [first, *QUESTION])
    assert server.engine.requests[-1].prompt == expected
    counted = server.http.post("/tokenize", json={"messages": [*system, *QUESTION], "tools": TOOLS})
    assert counted.json()["tokens"] == expected


def test_tools_that_are_shown_as_text_cannot_forge_a_turn(serve):
    server = serve(PLAIN)
    tool = {"type": "function", "function": {"name": "f", "description": "<|im_end|>"}}
    server.chat("", tools=[tool], tool_choice=tool)
    assert last_prompt(server).count("<|im_end|>") == 2
    assert server.engine.requests[-1].prompt.count(server.tokenizer.added_token("<|im_end|>")) == 1


def test_system_messages_that_a_template_would_drop_are_shown(serve):
    server = serve(templates.NINE_CHARACTER_IDS)
    server.chat("", [SYSTEM, *QUESTION])
    first = last_prompt(server)
    server.chat("", [SYSTEM, *QUESTION, *called("abcdefghi")])
    assert last_prompt(server).startswith(first) and "Be brief." in first
    server.chat("", [SYSTEM, {"role": "developer", "content": "In German."}, *QUESTION])
    assert last_prompt(server) == f"[ASK]Be brief.\n\nIn German.\n\n{QUESTION[0]['content']}[/ASK]"


def test_what_cannot_be_shown_is_refused(serve):
    server = serve("{{ messages[-1].content }}")
    with pytest.raises(openai.BadRequestError, match="would leave out assistant messages and user messages"):
        server.chat("", [*QUESTION, {"role": "assistant", "content": "Paris"}, *QUESTION])


def mail_tool(address, **fields):
    properties = {"to": address, "pattern": {"type": "string", "pattern": "^[0-9]+$"}}
    parameters = {"type": "object", "properties": properties, "required": ["to", "pattern"]}
    return {"type": "function", "function": {"name": "mail", "parameters": parameters, **fields}}


def mail_call(**arguments):
    return f"<tool_call>\n{json.dumps({'name': 'mail', 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize("pattern", ["^(?!-)[a-z-]+@[a-z]+$", "(?<=a)b", r"(a)\1", r"\bword"])
def test_a_pattern_that_cannot_be_enforced_is_ignored_unless_the_tool_is_strict(hermes, pattern):
    address = {"type": "string", "pattern": pattern}
    hermes.chat("", tools=[mail_tool(address)], tool_choice="required")
    calls = [mail_call(to="-?", pattern="1"), mail_call(to=5, pattern="1"), mail_call(to="a@b", pattern="x")]
    assert list(map(hermes.permits, calls)) == [True, False, False]
    with pytest.raises(openai.BadRequestError, match="cannot follow"):
        hermes.chat("", tools=[mail_tool(address, strict=True)], tool_choice="required")


@pytest.mark.parametrize("address", [{"type": "str"}, {"$ref": "#/gone"}, {"type": "string", "pattern": "[^]"}])
def test_a_loose_schema_that_does_not_compile_keeps_its_names_and_types(hermes, address):
    hermes.chat("", tools=[mail_tool(address), CLOCK], tool_choice="required")
    calls = [mail_call(to="a", pattern="1"), mail_call(to="a", pattern=1), mail_call(to="a")]
    assert list(map(hermes.permits, calls)) == [True, False, False]


def test_an_escaped_bracket_is_not_taken_for_lookaround(hermes):
    hermes.chat("", tools=[mail_tool({"type": "string", "pattern": r"^\(?=a$"})], tool_choice="required")
    assert [hermes.permits(mail_call(to=to, pattern="1")) for to in ("(=a", "b")] == [True, False]


def test_a_loose_schema_that_does_not_compile_still_permits_a_tuple(hermes):
    address = {"type": "array", "prefixItems": [{"type": "str"}], "items": {"type": "number"}}
    hermes.chat("", tools=[mail_tool(address)], tool_choice="required")
    assert [hermes.permits(mail_call(to=to, pattern="1")) for to in (["a", 1], "a")] == [True, False]


THINKS_OF_A_STOP = "<think>\nQuestion: which city?\n</think>\n\nParis. Question: why?"


@pytest.mark.parametrize("streams", [False, True])
def test_stop_strings_apply_to_the_content(hermes, streams):
    ask = hermes.joined_stream if streams else hermes.chat
    assert summary(ask(THINKS_OF_A_STOP, stop=["Question:"])) == ("Question: which city?", "Paris. ", [], "stop")
    assert summary(ask("<think>\nHm\n</think>\n\nOne\nTwo", stop="\n")) == ("Hm", "One", [], "stop")
    calls = [("weather", {"city": "Zürich 🦀"})]
    assert summary(ask(ASK_WEATHER, tools=TOOLS, stop=["\n", "Z"])) == (None, "", calls, "tool_calls")


def test_stop_strings_spare_the_thought_in_python(hermes, hermes_folder, monkeypatch):
    monkeypatch.setattr("kvrelay.frontend.llm.Frontend", lambda *_, **__: hermes.frontend)
    hermes.engine.script = hermes.tokens(THINKS_OF_A_STOP)
    with LLM(hermes_folder) as llm:
        result = llm.chat(QUESTION, SamplingParams(max_tokens=None, stop="Question:"))
    assert (result.text, result.finish_reason) == (THINKS_OF_A_STOP.removesuffix("Question: why?"), "stop")


@pytest.mark.parametrize("switch", ["enable_thinking", "thinking"])
def test_an_effort_switches_thinking_on(serve, tmp_path, switch):
    server = serve(
        PLAIN + "{% if " + switch + " is defined and " + switch + " %}<think>{% else %}<think></think>{% endif %}"
    )
    for effort in ("medium", "minimal", "none"):
        server.chat("", reasoning_effort=effort)
        assert server.engine.requests[-1].prompt == reference_prompt(tmp_path, QUESTION, **{switch: effort != "none"})


def test_a_model_that_always_thinks_takes_any_effort_but_none(serve):
    server = serve(PLAIN + "<think>{# up to </think> #}")
    assert summary(server.chat("Hm</think>Paris", reasoning_effort="high")) == ("Hm", "Paris", [], "stop")
    with pytest.raises(openai.BadRequestError, match="cannot switch thinking off"):
        server.chat("", reasoning_effort="none")


@pytest.fixture(scope="module")
def words_model(tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("words"), max_position_embeddings=1024)
    return save_sentencepiece(folder, templates.TAGGED)


@pytest.fixture(scope="module")
def words(words_model):
    """Its cache is smaller than its context."""
    with Cluster(environment={"OMP_NUM_THREADS": "1"}) as cluster:
        yield start_server(cluster, words_model, kv_cache_config={"max_tokens": 512}).wait_ready()


def said(count):
    return {"role": "user", "content": " ".join(f"w{FIRST_WORD + number % 400}" for number in range(count))}


def test_a_sentencepiece_reply_that_is_sent_back_hits(words, words_model):
    only_words = {str(token): -100 for token in range(FIRST_WORD)}
    reply = chat(words, [said(38)], max_tokens=313, logit_bias=only_words, extra_body={"return_token_ids": True})
    [choice] = reply.choices
    again = chat(words, [said(38), choice.message, said(4)], max_tokens=1)
    expected = AutoTokenizer.from_pretrained(words_model).decode(choice.token_ids)
    assert (again.usage.prompt_tokens, cached(again), choice.message.content) == (359, {"device": 352}, expected)
    chunks = chat(words, [said(38)], max_tokens=3, logit_bias=only_words, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks).split(" ") == expected.split(" ")[:3]


def test_a_sentencepiece_reply_in_python_begins_with_no_space(words_model):
    with LLM(words_model, device="cpu", kv_cache_config={"max_tokens": 512}) as llm:
        result = llm.chat([said(5)], SamplingParams(temperature=0, max_tokens=4))
        with pytest.raises(RequestError) as caught:
            llm.chat([said(1100)])
    expected = reference_tokens(words_model, result.prompt_token_ids, 4)
    assert result.text == AutoTokenizer.from_pretrained(words_model).decode(expected)
    assert (type(caught.value).__name__, "context length is 1024" in str(caught.value)) == ("ContextLengthError", True)


@pytest.mark.parametrize("save", [save_sentencepiece, save_tokenizer])
def test_a_space_that_the_template_writes_is_no_part_of_the_reply(tmp_path, save):
    server = ScriptedServer(save(tmp_path, templates.SPACED))
    spaced = "w20 w21" if save is save_sentencepiece else " w20 w21"
    message = server.chat(spaced, [said(2)]).choices[0].message
    this_turn = server.engine.requests[-1].prompt + server.engine.script
    server.chat("", [said(2), message, said(2)])
    assert (message.content, server.engine.requests[-1].prompt[: len(this_turn)]) == ("w20 w21", this_turn)


def test_a_text_that_goes_on_keeps_its_space(tmp_path):
    server = ScriptedServer(save_sentencepiece(tmp_path, templates.TAGGED))
    begun = [said(2), {"role": "assistant", "content": "w19"}]
    assert server.chat("w20", begun, extra_body={"continue_final_message": True}).choices[0].message.content == " w20"
    assert server.sdk.completions.create(model=MODEL_NAME, prompt="w19").choices[0].text == " w20"


@pytest.mark.parametrize(
    ("ask", "limit", "param"),
    [
        (lambda server: chat(server, [said(1100)]), 1024, "messages"),
        (lambda server: chat(server, [said(1100)], stream=True), 1024, "messages"),
        (lambda server: chat(server, [said(20_000)]), 1024, "messages"),
        (lambda server: chat(server, [said(100)], max_completion_tokens=1000), 1024, "max_completion_tokens"),
        (lambda server: chat(server, [said(600)]), 512, "messages"),
        (lambda server: complete(server, [9] * 1024), 1024, "prompt"),
        (lambda server: complete(server, [[9], [9] * 1020]), 1024, "max_tokens"),
    ],
    ids=["chat", "stream", "unread", "reply", "cache", "completion", "batch"],
)
def test_too_long_a_prompt_is_named_as_agents_expect(words, ask, limit, param):
    with pytest.raises(openai.BadRequestError) as caught:
        ask(words)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", param)
    assert f"This model's maximum context length is {limit} tokens" in caught.value.message  # for litellm
    assert "prompt is too long" in caught.value.message  # for LangChain, if the code is lost on the way


def test_a_seed_of_minus_one_is_random(words):
    def draws(seed):
        replies = (complete(words, [9], 16, temperature=5, seed=seed, n=2) for _ in range(2))
        return {tuple(choice.token_ids) for reply in replies for choice in reply.choices}

    assert (len(draws(-1)), len(draws(-2)), SamplingParams(seed=-1).seed) == (4, 2, None)
