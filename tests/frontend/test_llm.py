"""The Python API."""

import json

import numpy as np
import psutil
import pytest
import torch

from kvrelay import LLM, SamplingParams
from kvrelay.errors import ConfigError, EngineError, RequestError
from tests.support.models import SMOL, VOCAB, random_prompt, reference_model, reference_tokens
from tests.support.schemas import chain_of_refs
from tests.support.servers import QUESTION, cached, complete, token_ids
from tests.support.waiting import eventually

GREEDY = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(model, settings):
    with LLM(model, max_queued_requests=4, **settings) as llm:
        yield llm


def test_a_batch_larger_than_the_queue_comes_back_in_order(llm, model):
    prompts = [random_prompt(10 + 7 * index, seed=500 + index) for index in range(9)]
    params = [SamplingParams(max_tokens=9 - index, temperature=0, ignore_eos=True) for index in range(9)]
    expected = [reference_tokens(model, prompt, each.max_tokens) for prompt, each in zip(prompts, params, strict=True)]
    assert [result.token_ids for result in llm.generate(iter(prompts), params)] == expected
    assert llm.generate([]) == []


def test_it_shares_the_pool_with_a_server(llm, tiny):
    prompt = random_prompt(97, seed=510)
    ours = llm.generate(prompt, GREEDY, cache_salt="s", conversation_id="c")
    eventually(lambda: llm.metrics()["pool_saves_pending"] == 0)
    theirs = complete(tiny, prompt, cache_salt="s")
    assert (ours.cached_tokens, cached(theirs), token_ids(theirs)) == (0, {"pool": 96}, ours.token_ids)

    assert llm.generate(prompt, GREEDY, cache_salt="s").cached_tokens_by_source.device == 96
    llm.reset_prefix_cache()
    assert llm.generate(prompt, GREEDY, cache_salt="s").cached_tokens_by_source.pool == 96


def test_numpy_values_retention_and_logprobs(llm, model):
    prompt = random_prompt(10, seed=511)
    params = SamplingParams(max_tokens=np.int64(3), temperature=np.float32(0), logprobs=2, ignore_eos=True)
    result = llm.generate(np.array(prompt), params, kv_cache_retention={"decode_retention_priority": 80})
    assert [each.top[0][0] for each in result.logprobs] == result.token_ids == reference_tokens(model, prompt, 3)


def test_truncation_and_allowed_tokens(llm):
    prompt, params = random_prompt(50, seed=513), SamplingParams(max_tokens=2, allowed_token_ids=[np.int64(7)])
    result = llm.generate(prompt, params, truncate_prompt_tokens=9)
    assert (result.prompt_token_ids, result.token_ids) == (prompt[-9:], [7, 7])
    assert (
        llm.generate(prompt, params, truncate_prompt_tokens=9, truncation_side="right").prompt_token_ids == prompt[:9]
    )
    with pytest.raises(RequestError, match="left or right"):
        llm.generate(prompt, params, truncate_prompt_tokens=9, truncation_side="end")


def test_prompt_logprobs(llm, model):
    prompt = random_prompt(10, seed=512)
    result = llm.generate(prompt, SamplingParams(max_tokens=1, prompt_logprobs=1))
    likeliest = reference_model(model)(torch.tensor([prompt])).logits[0, :-1].argmax(-1).tolist()
    assert [each.top[0][0] for each in result.prompt_logprobs] == likeliest


@pytest.mark.parametrize(
    ("arguments", "field"),
    [
        ({"prompts": [[3], [VOCAB]]}, "prompt"),
        ({"prompts": [[3], []]}, "prompt"),
        *(({"prompts": bad}, "prompt") for bad in ([3, 4.5], None, b"ab", [b"ab"], {"prompt": [3]}, QUESTION)),
        ({"prompts": [3], "sampling_params": {"max_token": 2}}, "sampling_params"),
        ({"prompts": [3], "kv_cache_retention": {"priority": 5}}, "kv_cache_retention"),
        ({"prompts": [3], "kv_cache_retention": {"token_range_retention_configs": [{"end": 5}]}}, "kv_cache_retention"),
        ({"prompts": [3], "adapter": "none"}, "adapter"),
        ({"prompts": [3], "json_schema": {"type": "thing"}}, "json_schema"),
        ({"prompts": "text"}, "prompt"),
        ({"prompts": [3], "cache_salt": "\ud800"}, "cache_salt"),
        ({"prompts": [3], "sampling_params": SamplingParams(ignore_eos="yes")}, "sampling_params"),
        ({"prompts": [[3]], "sampling_params": [GREEDY, GREEDY]}, "sampling_params"),
    ],
)
def test_bad_input_is_named_and_leaves_the_engine_idle(llm, arguments, field):
    with pytest.raises(RequestError) as caught:
        llm.generate(**arguments)
    assert caught.value.field == field
    assert len(llm.generate([3], GREEDY).token_ids) == 8
    eventually(lambda: llm.metrics()["pages_in_use"] == 0)


def test_a_raw_grammar_is_tried_before_the_engine_gets_it(agent_model):
    too_deep = json.dumps({"grammars": [{"json_schema": chain_of_refs(6000)}]})  # it would end the engine
    with LLM(agent_model, dtype="float32", device="cpu", kv_cache_config={"max_tokens": 512}) as llm:
        with pytest.raises(RequestError, match="too deep"):
            llm.generate("a", SamplingParams(grammar=too_deep))
        with pytest.raises(RequestError, match="only one structure"):
            llm.generate("a", SamplingParams(grammar='start: "a"'), json_schema={})
        grammars = ['start: "lark"', 'root ::= "gbnf"', '{"grammars": [{"json_schema": {"const": 7}}]}']
        results = llm.generate(["a"] * 3, [SamplingParams(grammar=each) for each in grammars])
    assert [result.text for result in results] == ["lark", "gbnf", "7"]


def test_text_and_chat_and_closing():
    before = set(psutil.Process().children())
    with LLM(SMOL, dtype="float32", device="cpu", kv_cache_config={"max_tokens": 512}) as llm:
        counted = llm.generate("one, two, three, four,", SamplingParams(temperature=0, stop=" seven"))
        answer = llm.chat(
            [{"role": "user", "content": "What is the capital of France?"}], SamplingParams(temperature=0)
        )
        schema = {"properties": {"city": {"enum": ["Paris"]}}, "required": ["city"], "additionalProperties": False}
        shaped = llm.chat(QUESTION, SamplingParams(temperature=0), json_schema={"type": "object", **schema})
    assert json.loads(shaped.text) == {"city": "Paris"}
    assert (counted.text, counted.finish_reason) == (" five, six,", "stop")
    assert "Paris" in answer.text
    assert set(psutil.Process().children()) <= before
    with pytest.raises(EngineError, match="shut down"):
        llm.generate("more")


def test_an_unknown_setting_suggests_the_nearest(model):
    with pytest.raises(ConfigError, match="max_batch_size"):
        LLM(model, max_batchsize=2)
