"""Bad input gets an error in OpenAI's shape that names the field."""

import asyncio
import json

import httpx
import openai
import pytest

from kvrelay import SamplingParams
from kvrelay.errors import OverloadedError, RequestError
from kvrelay.frontend.choices import MAX_N
from kvrelay.server.fields import MAX_TICKET_CHARS
from kvrelay.server.openai.body import MAX_CHOICES
from kvrelay.web.guards import BodyBudget
from kvrelay.web.request import MAX_BODY_BYTES, MAX_BRACKETS
from tests.support.models import VOCAB, random_prompt, reference_tokens
from tests.support.servers import complete, sdk, token_ids
from tests.support.waiting import eventually

USER = {"role": "user", "content": "hi"}
TOOL = {"type": "function", "function": {"name": "f"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


@pytest.fixture(scope="module")
def http(tiny):
    with httpx.Client(base_url=tiny.url, timeout=60) as client:
        yield client


def refusal(reply):
    error = reply.json()["error"]
    assert error["message"]
    assert error["type"] == "invalid_request_error"
    return reply.status_code, error["param"]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(
            ("prompt", bad)
            for bad in (None, [], 5, [1.5], [True], [-1], [VOCAB], [10**30], [[1], []], [[1], [VOCAB]], [[1], 2])
        ),
        ("prompt", "text, for a model with no tokenizer"),
        ("prompt", [3] * 131073),
        ("prompt", "a\ud800"),
        *(("max_tokens", bad) for bad in (0, -1, "8", True, 1.5, 10**30)),
        ("max_completion_tokens", 0),
        *(("temperature", bad) for bad in (-1, "hot", float("nan"), float("inf"), 10**400)),
        ("top_p", 1.5),
        ("top_k", -2),
        ("seed", 10**30),
        ("min_tokens", 17),
        *(("stop", bad) for bad in (5, [5], [""], ["\udc00"], "no tokenizer")),
        ("stop_token_ids", [VOCAB]),
        *(
            ("logit_bias", bad)
            for bad in ([], {"a": 1}, {"1": 101}, {"1": 1, "2": float("nan"), "3": 2}, {str(VOCAB): 1})
        ),
        *(("logprobs", bad) for bad in (21, "yes")),
        ("stream", "yes"),
        ("stream_options", {"include_usage": 3}),
        ("model", 5),
        *(("cache_salt", bad) for bad in ("", 5, "s" * 1025, "\ud800")),
        *(("conversation_params", bad) for bad in ("id", {"conversation_id": "c" * 1025})),
        ("kv_cache_retention", {"token_range_retention_configs": 5}),
        *(("n", bad) for bad in (0, MAX_N + 1)),
        ("prompt", [[3]] * (MAX_CHOICES + 1)),
        ("best_of", 2),
        ("suffix", "the end"),
        ("no_repeat_ngram_size", 3),
        ("bad", ["x"]),
        ("bad_token_ids", [5]),
        ("length_penalty", 2.0),
        ("kv_transfer_params", {"do_remote_decode": True}),
        *(("prompt_logprobs", bad) for bad in (-1, 21, True, "1")),
        *(("truncate_prompt_tokens", bad) for bad in (0, -2, 131073, "1")),
        ("truncation_side", "middle"),
        *(("allowed_token_ids", bad) for bad in ([], [-1], [VOCAB], 5, [5] * 4097)),
        *(("bad_words", bad) for bad in ([""], [" "], [5], ["a"] * 257, ["a" * 129], ["no tokenizer"])),
        *(("thinking_token_budget", bad) for bad in (-2, 1.5, True, 5)),
        ("include_reasoning", False),
        ("explain_cache", "yes"),
        ("tools", [{"type": "function", "function": {"name": "f"}}]),
        ("logit_bias", dict.fromkeys(range(4097), 1)),
        ("disaggregated_params", {"request_type": "both"}),
        ("disaggregated_params", {"encoded_opaque_state": "t" * (MAX_TICKET_CHARS + 1)}),
        ("response_format", {"type": "json_object"}),
        ("disaggregated_params", {"request_type": "generation_only"}),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_completion_field_is_named(http, field, value):
    reply = http.post("/v1/completions", content=json.dumps({"prompt": [3, 4], field: value}))
    assert refusal(reply) == (400, field)


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({}, "messages", "no tokenizer"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [{"role": "wizard", "content": "hi"}]}, "messages", "messages.0.role"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages", "content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages", "image_url parts"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages", "reads only text"),
        ({"messages": [USER] * 16385}, "messages", "at most 16384"),
        ({"messages": [{"role": "user", "content": [0] * 4000}] * 9}, "messages", "32768 parts and tool calls"),
        ({"messages": [{"role": "assistant", "tool_calls": [0] * 1000}] * 33}, "messages", "parts and tool calls"),
        ({"messages": [{"role": "user", "text": "hi"}]}, "messages", "a user message needs content"),
        ({"messages": [{"role": "user", "content": None}]}, "messages", "no tokenizer"),
        ({"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, "messages", "older form"),
        ({"tools": [TOOL]}, "messages", "no tokenizer"),
        ({"tools": [TOOL] * 1025}, "tools", "at most 1024"),
        ({"tools": [{"function": {"name": 'a"b'}}]}, "tools", "tools.0.function.name"),
        ({"tool_choice": "required"}, "tool_choice", "no tool to call"),
        ({"tool_choice": TOOL}, "tool_choice", "not among the tools"),
        ({"tool_choice": "always"}, "tool_choice", "must be none, auto"),
        ({"functions": [{"name": "f"}]}, "functions", "not supported"),
        ({"echo": True}, "echo", "not supported"),
        ({"reasoning_effort": "high"}, "reasoning_effort", "has no reasoning_effort"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message", "both"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages", "tool_calls.0.function"),
        ({"tools": [{"type": "function"}]}, "tools", "tools.0.function"),
        ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs", "from 0 to 20"),
        ({"kv_cache_retention": {"decode_retention_priority": 101}}, "kv_cache_retention.priority", "from 0 to 100"),
    ],
)
def test_a_bad_chat_field_is_named(http, fields, param, words):
    reply = http.post("/v1/chat/completions", json={"messages": [USER], **fields})
    assert refusal(reply) == (400, param)
    assert words in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("body", "param"),
    [
        (b"", None),
        (b"[]", None),
        (b"\xff\xfe", None),
        (b'{"prompt": [3, 4', "prompt"),
        (b'{"seed": 1,\n "prompt": "a\xffb"}', "prompt"),
        (b'{"prompt": [3], "seed": ' + b"9" * 5000 + b"}", "seed"),
        (b'{"prompt": [3],\n"extra": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", "extra"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_body_that_is_not_json(http, body, param):
    assert refusal(http.post("/v1/completions", content=body)) == (400, param)


@pytest.mark.parametrize(
    "bad", [-101, 10**400, float("nan"), float("inf"), True, "1", None], ids=lambda bad: ascii(bad)[:8]
)
@pytest.mark.parametrize("place", [0, 1, 2])
def test_one_bad_entry_is_found_anywhere_in_a_list(bad, place):
    values = [1, 2, 3]
    values[place] = bad
    for fields in (
        {"stop_token_ids": values},
        {"logit_bias": dict(enumerate(values))},
        {"logit_bias": {each if each is bad else each + 1: 0.5 for each in values}},
    ):
        with pytest.raises(RequestError, match=f"{next(iter(fields))} must be"):
            SamplingParams(**fields)


def test_a_body_over_the_limits(http):
    too_long = b" " * (MAX_BODY_BYTES + 1)
    for content in (too_long, iter([too_long]), b"[" + b"[]," * MAX_BRACKETS + b"0]"):
        assert refusal(http.post("/v1/completions", content=content)) == (413, None)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": [[3]] * 17, "n": 128}, "n"),
        ({"prompt": [3] * 100_000, "n": 128}, "n"),
        ({"prompt": [[3], [4]], "disaggregated_params": {"request_type": "context_only"}}, "disaggregated_params"),
        (
            {"prompt": [[3]] * 16, "n": 128, "logit_bias": dict.fromkeys(range(VOCAB), 1), "stop_token_ids": [3] * 600},
            "n",
        ),
        ({"prompt": [3] * 1000, "n": 100, "echo": True, "logprobs": 20}, "logprobs"),
        ({"prompt": [-1], "echo": True}, "prompt"),
        ({"prompt": [[3], [3] * 100_000], "max_tokens": 100_000, "stream": True}, "max_tokens"),
        ({"prompt": [3], "guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
    ],
)
def test_fields_that_are_bad_together(http, fields, param):
    assert refusal(http.post("/v1/completions", json=fields)) == (400, param)


@pytest.mark.parametrize("echo", [False, True])
@pytest.mark.parametrize(
    ("bad", "shown"),
    [(-1, "-1"), (VOCAB, str(VOCAB)), (2**32, "4294967296"), (10**4000, f"1{'0' * 17}...{'0' * 19}")],
    ids=["negative", "one too many", "beyond 32 bits", "huge"],
)
def test_a_token_id_outside_the_vocabulary_is_named(http, bad, shown, echo):
    response = http.post("/v1/completions", json={"prompt": [3, bad, 4], "echo": echo})
    assert refusal(response) == (400, "prompt")
    assert response.json()["error"]["message"] == f"prompt has token id {shown}, outside the vocabulary of {VOCAB}"


def test_a_full_queue_is_a_503_and_takes_the_other_choices_with_it(agent):
    with pytest.raises(openai.InternalServerError) as caught:
        complete(agent, [[3], [4], [5], [6]], 400, n=128)
    assert (caught.value.status_code, caught.value.code) == (503, "overloaded")
    assert len(token_ids(complete(agent, [3]))) == 8
    eventually(lambda: agent.client.metrics()["pages_in_use"] == 0)


def test_open_bodies_share_one_budget():
    async def scenario():
        leave = asyncio.Event()

        async def app(scope, receive, send):
            await receive()
            await leave.wait()

        async def receive():
            return {"body": b"x" * 6}

        budget = BodyBudget(app, max_bytes=10)
        first = asyncio.create_task(budget({}, receive, None))
        await asyncio.sleep(0)
        with pytest.raises(OverloadedError):
            await budget({}, receive, None)
        leave.set()
        await first
        await budget({}, receive, None)

    asyncio.run(scenario())


def test_what_does_not_exist(tiny, http):
    with pytest.raises(openai.NotFoundError) as caught:
        sdk(tiny).completions.create(model="other", prompt=[3])
    assert (caught.value.param, caught.value.code) == ("model", "model_not_found")
    assert refusal(http.get("/v1/nothing")) == (404, None)
    assert refusal(http.get("/v1/completions")) == (405, None)


@pytest.mark.parametrize("base", ["", "/v1/v1"])
def test_a_wrong_base_url_is_pointed_out(tiny, base):
    client = openai.OpenAI(base_url=tiny.url + base, api_key="none")
    with pytest.raises(openai.NotFoundError, match=f"no route {base}/chat/completions; did you mean /v1/chat/compl"):
        client.chat.completions.create(model="any", messages=[USER])


def test_what_is_odd_but_legal(tiny, http, model):
    prompt = random_prompt(5, seed=201)
    reply = complete(tiny, prompt, 3.0, n=2.0, top_k=1.0, temperature=1.0, length_penalty=1.0)
    assert [choice.token_ids for choice in reply.choices] == [reference_tokens(model, prompt, 3)] * 2
    assert http.head("/health").status_code == 200


def test_a_stream_that_the_engine_refuses_is_a_400_and_disturbs_no_other(tiny, model):
    prompt = random_prompt(20, seed=200)
    bystander = complete(tiny, prompt, 40, stream=True)
    with pytest.raises(openai.BadRequestError):
        complete(tiny, [VOCAB], stream=True)
    assert [token_ids(chunk)[0] for chunk in bystander] == reference_tokens(model, prompt, 40)
    assert "Traceback" not in tiny.process.log_file.read_text()
