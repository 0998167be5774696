"""Text in and out, on a real model."""

import httpx
import openai
import pytest
from transformers import AutoTokenizer

from kvrelay.checkpoint.files import resolve_model
from tests.support.models import SMOL, reference_tokens
from tests.support.servers import MODEL_NAME, QUESTION, cached, chat, complete, sdk, token_ids
from tests.support.waiting import eventually

COUNTING = "one, two, three, four,"


def test_chat_matches_transformers_and_leaves_out_the_end_token(smol):
    folder = resolve_model(SMOL)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    reply = chat(smol, extra_body={"return_token_ids": True})
    choice = reply.choices[0]

    assert choice.token_ids == reference_tokens(folder, prompt, len(choice.token_ids))
    assert (choice.token_ids[-1], choice.finish_reason) == (tokenizer.eos_token_id, "stop")
    assert (choice.message.role, choice.message.content) == ("assistant", tokenizer.decode(choice.token_ids[:-1]))
    assert reply.usage.prompt_tokens == len(prompt)


def test_a_stream_of_content_parts_equals_the_whole_reply_and_hits_its_cache(smol):
    whole = chat(smol, max_completion_tokens=5, extra_body={"cache_salt": "parts"})
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    options = {"stream": True, "stream_options": {"include_usage": True}, "extra_body": {"cache_salt": "parts"}}
    *chunks, last = chat(smol, parts, max_completion_tokens=5, **options)

    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant", None, None, None, None]
    assert cached(whole) == {}
    assert cached(last)["device"] >= 32


def test_chat_logprobs_spell_the_reply(smol):
    choice = chat(smol, max_tokens=4, logprobs=True, top_logprobs=2).choices[0]
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    assert [(len(each.top_logprobs), each.top_logprobs[0].token) for each in entries] == [(2, e.token) for e in entries]


def test_a_stop_string_across_tokens_never_leaks_and_ends_the_request(smol):
    chunks = list(complete(smol, COUNTING, 1500, stream=True, stop=["x, sev"]))
    assert "".join(chunk.choices[0].text for chunk in chunks) == " five, si"
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert eventually(lambda: smol.client.metrics()["pages_in_use"] == 0, timeout_s=20)


def test_stop_strings_wait_for_min_tokens(smol):
    assert complete(smol, COUNTING, stop=",").choices[0].text == " five"
    assert complete(smol, COUNTING, stop=",", min_tokens=3).choices[0].text == " five, six"


def test_text_held_back_for_a_stop_string_is_sent_at_the_end(smol):
    assert complete(smol, COUNTING, 3, stop=" six hundred").choices[0].text == " five, six"


def test_a_stream_never_splits_a_character(smol):
    chunks = list(complete(smol, "🦀" * 8, 12, stream=True))
    texts = [chunk.choices[0].text for chunk in chunks]
    assert "" in texts, "the reply should need several tokens for a character"
    assert "🦀" in texts
    assert "\ufffd" not in "".join(texts[:-1])
    assert len([token for chunk in chunks for token in token_ids(chunk)]) == 12


def test_each_choice_stops_by_itself(smol):
    reply = complete(smol, [COUNTING, "Monday, Tuesday,"], 5, stop=" six", n=2)
    assert [choice.finish_reason for choice in reply.choices] == ["stop", "stop", "length", "length"]
    assert [choice.text for choice in reply.choices[1:3]] == [" five,", " Wednesday, Thursday, Friday"]
    assert reply.usage.completion_tokens == 3 + 3 + 5 + 5


def test_the_sdk_joins_a_stream_of_several_choices(smol):
    fields = {"model": MODEL_NAME, "messages": QUESTION, "n": 3, "seed": 5, "temperature": 2, "max_tokens": 4}
    whole = sdk(smol).chat.completions.create(**fields)
    with sdk(smol).chat.completions.stream(**fields) as stream:
        joined = stream.until_done().current_completion_snapshot
    texts = [choice.message.content for choice in whole.choices]
    assert [(each.message.role, each.message.content) for each in joined.choices] == [("assistant", t) for t in texts]
    assert len(set(texts)) == 3


def test_echo_gives_the_prompt_back_and_offsets_that_point_at_each_token(smol):
    prompt = f"<|im_start|>{COUNTING}"
    choice = complete(smol, prompt, 3, echo=True, logprobs=0, stop=" five, seven").choices[0]
    assert choice.text == f"{prompt} five, six" == "".join(choice.logprobs.tokens)
    assert all(map(choice.text.startswith, choice.logprobs.tokens, choice.logprobs.text_offset))


def test_stop_strings_and_special_tokens_can_be_kept(smol):
    assert complete(smol, COUNTING, stop="e, s", include_stop_str_in_output=True).choices[0].text == " five, s"
    texts = [
        complete(smol, "a", 1, logit_bias={1: 100}, skip_special_tokens=skip).choices[0].text for skip in (True, False)
    ]
    assert texts == ["", "<|im_start|>"]


def test_a_final_message_can_be_continued(smol):
    messages = [{"role": "user", "content": "Count to ten."}, {"role": "assistant", "content": COUNTING}]
    reply = chat(smol, messages, max_tokens=3, extra_body={"continue_final_message": True})
    assert reply.choices[0].message.content == " five, six"


def test_tokenize_and_detokenize(smol):
    def post(path, **body):
        return httpx.post(smol.url + path, json=body).json()

    tokenizer, text = AutoTokenizer.from_pretrained(resolve_model(SMOL)), "<|im_start|>Hello 🦀"
    plain = post("/tokenize", prompt=text, return_token_strs=True)
    assert (plain["tokens"], plain["token_strs"][:2]) == (tokenizer.encode(text), ["<|im_start|>", "Hello"])
    assert post("/detokenize", tokens=plain["tokens"]) == {"prompt": text}
    for header in (True, False):
        expected = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=header, return_dict=False)
        assert post("/tokenize", messages=QUESTION, add_generation_prompt=header)["tokens"] == expected

    too_long = post("/tokenize", prompt="1" * 60_000)
    assert (too_long["count"], too_long["max_model_len"]) == (60_000, 8192)
    assert post("/tokenize")["error"]["param"] == "prompt"
    assert post("/detokenize", tokens=[-1])["error"]["param"] == "tokens"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        ({"messages": [{"role": "user", "content": "word " * 9000}]}, "messages"),
        ({"messages": [{"role": "user", "content": "1" * 200_000}]}, "messages"),
        ({"messages": [{"role": "user", "content": "word " * 1_000_000}]}, "messages"),
    ],
)
def test_refusals_that_need_a_tokenizer(smol, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(smol, extra_body=fields)
    assert caught.value.param == param
