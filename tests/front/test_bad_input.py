"""Bad input gets an error in OpenAI's shape that names the field."""

import json

import httpx
import openai
import pytest

from kvrelay.server.body import MAX_BODY_BYTES, MAX_BRACKETS
from tests.support.models import VOCAB, random_prompt, reference_tokens
from tests.support.servers import complete, sdk, token_ids

USER = {"role": "user", "content": "hi"}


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
        *(("prompt", bad) for bad in (None, [], 5, [1.5], [True], [-1], [VOCAB], [10**30], [[1], [2]], ["a", "b"])),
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
        *(("logit_bias", bad) for bad in ([], {"a": 1}, {"1": 101}, {str(VOCAB): 1})),
        *(("logprobs", bad) for bad in (21, "yes")),
        ("stream", "yes"),
        ("stream_options", {"include_usage": 3}),
        ("model", 5),
        *(("cache_salt", bad) for bad in ("", 5, "s" * 1025, "\ud800")),
        *(("conversation_params", bad) for bad in ("id", {"conversation_id": "c" * 1025})),
        ("kv_cache_retention", {"token_range_retention_configs": 5}),
        ("n", 2),
        ("echo", True),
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
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages", "only content parts"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages", "not supported"),
        ({"tools": [{"type": "function"}]}, "tools", "not supported"),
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


def test_a_body_over_the_limits(http):
    too_long = b" " * (MAX_BODY_BYTES + 1)
    for content in (too_long, iter([too_long]), b"[" + b"[]," * MAX_BRACKETS + b"0]"):
        assert refusal(http.post("/v1/completions", content=content)) == (413, None)


def test_what_does_not_exist(tiny, http):
    with pytest.raises(openai.NotFoundError) as caught:
        sdk(tiny).completions.create(model="other", prompt=[3])
    assert (caught.value.param, caught.value.code) == ("model", "model_not_found")
    assert refusal(http.get("/v1/nothing")) == (404, None)
    assert refusal(http.get("/v1/completions")) == (405, None)


def test_a_stream_that_the_engine_refuses_is_a_400_and_disturbs_no_other(tiny, model):
    prompt = random_prompt(20, seed=200)
    bystander = complete(tiny, prompt, 40, stream=True)
    with pytest.raises(openai.BadRequestError):
        complete(tiny, [VOCAB], stream=True)
    assert [token_ids(chunk)[0] for chunk in bystander] == reference_tokens(model, prompt, 40)
    assert "Traceback" not in tiny.process.log_tail()
