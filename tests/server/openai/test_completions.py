"""Completions by token ids, against transformers."""

import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from kvrelay.core.stats import METRICS
from tests.support.models import random_prompt, reference_model, reference_tokens
from tests.support.servers import MODEL_NAME, cached, complete, sdk, token_ids


def test_a_prompt_is_computed_then_found_locally_then_in_the_pool(tiny, model):
    prompt = random_prompt(97, seed=100)
    cold, local = complete(tiny, prompt), complete(tiny, prompt)
    tiny.client.wait_for_saves()
    httpx.post(f"{tiny.url}/reset_prefix_cache").raise_for_status()
    pooled = complete(tiny, prompt)

    assert token_ids(cold) == token_ids(local) == token_ids(pooled) == reference_tokens(model, prompt)
    assert (cached(local), cached(pooled)) == ({"device": 96}, {"pool": 96})
    assert cold.usage.prompt_tokens_details.cached_tokens < 32
    assert (cold.choices[0].text, cold.choices[0].finish_reason) == ("", "length")
    assert (cold.usage.prompt_tokens, cold.usage.completion_tokens, cold.usage.total_tokens) == (97, 8, 105)


def test_a_stream_has_a_chunk_for_each_token_and_then_the_usage(tiny, model):
    prompt = random_prompt(65, seed=101)
    complete(tiny, prompt)
    *chunks, last = complete(tiny, prompt, stream=True, stream_options={"include_usage": True})

    assert [token_ids(chunk) for chunk in chunks] == [[token] for token in reference_tokens(model, prompt)]
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 7 + ["length"]
    assert (last.choices, cached(last)) == ([], {"device": 64})
    assert len({chunk.id for chunk in [*chunks, last]}) == 1


def test_concurrent_requests_each_get_their_own_answer(tiny, model):
    prompts = [random_prompt(20 + 9 * index, seed=110 + index) for index in range(8)]
    with ThreadPoolExecutor(8) as threads:
        replies = list(threads.map(lambda prompt: complete(tiny, prompt), prompts))
    assert [token_ids(reply) for reply in replies] == [reference_tokens(model, prompt) for prompt in prompts]


def test_only_the_same_salt_shares_kv_whether_in_the_body_or_a_header(tiny):
    prompt = random_prompt(65, seed=102)
    assert cached(complete(tiny, prompt, cache_salt="café")) == {}
    assert cached(complete(tiny, prompt, cache_salt="other")) == {}
    reply = httpx.post(
        f"{tiny.url}/v1/completions", json={"prompt": prompt}, headers={b"x-cache-salt": "café".encode()}
    )
    assert reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 64
    with pytest.raises(openai.BadRequestError, match="differ"):
        complete(tiny, prompt, cache_salt="mine", headers={"x-cache-salt": "theirs"})
    assert "café" not in tiny.process.log_tail()


def test_logprobs_are_the_models_own(tiny, model):
    prompt = random_prompt(12, seed=103)
    expected = reference_model(model)(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).topk(3)
    logprobs = complete(tiny, prompt, 2, logprobs=3).choices[0].logprobs

    names = [f"token_id:{token}" for token in expected.indices.tolist()]
    assert logprobs.top_logprobs[0] == pytest.approx(dict(zip(names, expected.values.tolist(), strict=True)), abs=1e-3)
    assert (logprobs.tokens[0], len(logprobs.token_logprobs)) == (names[0], 2)


def test_sampling_fields_reach_the_engine(tiny):
    prompt = random_prompt(12, seed=104)
    assert token_ids(complete(tiny, prompt, 3, logit_bias={"7": 100})) == [7, 7, 7]
    assert len(set(token_ids(complete(tiny, prompt, 40, repetition_penalty=100, frequency_penalty=2)))) == 40

    stopped = complete(tiny, prompt, logit_bias={"7": 100}, stop_token_ids=[7], min_tokens=2)
    assert (token_ids(stopped)[2:], stopped.choices[0].finish_reason) == ([7], "stop")

    first, again, other = (token_ids(complete(tiny, prompt, temperature=2, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other


def test_what_routers_and_load_generators_add_is_accepted(tiny, model):
    prompt = random_prompt(12, seed=105)
    reply = complete(
        tiny,
        [prompt],
        None,
        max_completion_tokens=8,
        logprobs=False,
        n=1,
        top_p=None,
        stream_options={"include_usage": None},
        response_format={"type": "text"},
        routing_hint={"any": ["thing"]},
        conversation_params={"conversation_id": "one"},
        kv_cache_retention={"token_range_retention_configs": [{"token_end": 8, "priority": 90, "duration_ms": None}]},
        headers={"x-correlation-id": "two"},
    )
    assert (token_ids(reply), reply.choices[0].logprobs) == (reference_tokens(model, prompt), None)


def test_models_and_health(tiny):
    [card] = sdk(tiny).models.list()
    assert (card.id, card.max_model_len) == (MODEL_NAME, 131072)
    assert sdk(tiny).models.retrieve(MODEL_NAME) == card
    assert httpx.get(f"{tiny.url}/server_info").json()["served_model_name"] == MODEL_NAME
    assert httpx.get(f"{tiny.url}/model_info").json()["model_path"] == MODEL_NAME
    assert httpx.get(f"{tiny.url}/health").json() == {"status": "ok", "pool": "ok"}


def test_metrics_are_current_as_of_the_last_reply(tiny):
    before = tiny.client.metrics()
    complete(tiny, random_prompt(50, seed=106), cache_salt="metrics")
    after = tiny.client.metrics()
    assert after.keys() >= METRICS.keys()
    assert after["prompt_tokens_computed_total"] - before["prompt_tokens_computed_total"] == 50


def test_histograms_and_tokens_by_source(tiny):
    def scrape():
        families = text_string_to_metric_families(httpx.get(f"{tiny.url}/metrics").text)
        return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}

    prompt, before, started = random_prompt(65, seed=107), scrape(), time.monotonic()
    for _ in range(2):
        complete(tiny, prompt, 5, cache_salt="secret-salt")
    elapsed, after = time.monotonic() - started, scrape()

    def rise(name, *labels):
        return after[f"kvrelay_{name}", *labels] - before[f"kvrelay_{name}", *labels]

    names = ("request_queue_time_seconds", "time_to_first_token_seconds", "inter_token_latency_seconds")
    assert [rise(f"{name}_count", MODEL_NAME) for name in names] == [2, 2, 8]
    queued, first, gaps = (rise(f"{name}_sum", MODEL_NAME) for name in names)
    assert 0 <= queued < first < first + gaps < elapsed
    assert [rise("prompt_tokens_total", source) for source in ("uncached", "device", "pool")] == [66, 64, 0]
    assert "secret-salt" not in str(after)


def test_a_batch_of_prompts_with_n_choices_each(tiny, model):
    prompts = [random_prompt(65, seed=120), random_prompt(33, seed=121)]
    expected = [reference_tokens(model, prompt) for prompt in prompts for _ in range(3)]
    before = tiny.client.metrics()["prompt_tokens_computed_total"]
    cold = complete(tiny, prompts, n=3, cache_salt="batch")
    assert [(choice.index, choice.token_ids) for choice in cold.choices] == list(enumerate(expected))
    assert (cold.usage.prompt_tokens, cold.usage.completion_tokens, cached(cold)) == (98, 48, {})
    assert tiny.client.metrics()["prompt_tokens_computed_total"] - before == 98 + 4

    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = complete(tiny, prompts, n=3, cache_salt="batch", stream=True, stream_options=options)
    streamed = [[token_ids(chunk)[0] for chunk in chunks if chunk.choices[0].index == index] for index in range(6)]
    assert (streamed, cached(last)) == (expected, {"device": 96})
    assert [chunk.usage.completion_tokens for chunk in chunks] == list(range(1, 49))


def test_seeded_choices_differ_and_repeat(tiny):
    def choices(n, seed):
        return [tuple(each.token_ids) for each in complete(tiny, prompt, n=n, temperature=2, seed=seed).choices]

    prompt = random_prompt(40, seed=122)
    first = choices(4, seed=1)
    assert (choices(4, seed=1), choices(1, seed=1)) == (first, first[:1])
    assert len({*first, *choices(4, seed=2)}) == 8


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_scores_the_prompt_whether_or_not_it_is_cached(tiny, model, max_tokens):
    prompt = random_prompt(300, seed=123 + max_tokens)
    tokens = prompt + reference_tokens(model, prompt, 2)[:max_tokens]
    scores = reference_model(model)(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
    expected = [None, *scores.gather(1, torch.tensor(tokens[1:])[:, None])[:, 0].tolist()]

    cold = complete(tiny, prompt, max_tokens, echo=True, logprobs=1)
    assert cached(complete(tiny, prompt, 1))["device"] >= 288
    chunks = complete(tiny, prompt, max_tokens, echo=True, logprobs=1, stream=True)
    logprobs = cold.choices[0].logprobs
    assert logprobs.token_logprobs == pytest.approx(expected, abs=1e-3)
    assert [x for chunk in chunks for x in chunk.choices[0].logprobs.token_logprobs] == pytest.approx(
        expected, abs=1e-3
    )
    assert [max(top.values()) for top in logprobs.top_logprobs[1:]] == pytest.approx(scores.amax(1).tolist(), abs=1e-3)
    assert (cold.usage.completion_tokens, len(token_ids(cold)), cold.choices[0].finish_reason) == (
        max_tokens,
        max_tokens,
        "length",
    )


def test_the_first_choice_scores_the_prompt_for_all(tiny):
    prompts = [random_prompt(97, seed) for seed in (140, 141)]
    before = tiny.client.metrics()["prompt_tokens_computed_total"]
    whole = complete(tiny, prompts, 2, n=3, echo=True, logprobs=1)
    assert tiny.client.metrics()["prompt_tokens_computed_total"] - before == 2 * (97 + 2)

    chunks = [chunk.choices[0] for chunk in complete(tiny, prompts, 2, n=3, echo=True, logprobs=1, stream=True)]
    alone = [complete(tiny, prompt, 2, echo=True, logprobs=1).choices[0].logprobs.token_logprobs for prompt in prompts]
    for index, choice in enumerate(whole.choices):
        streamed = [score for chunk in chunks if chunk.index == index for score in chunk.logprobs.token_logprobs]
        assert choice.logprobs.token_logprobs == pytest.approx(alone[index // 3], abs=1e-3)
        assert streamed == pytest.approx(alone[index // 3], abs=1e-3)
    assert (len(whole.choices), whole.usage.prompt_tokens, whole.usage.completion_tokens) == (6, 194, 12)
