"""`Generate` and `Abort`, against transformers."""

import json
import re

import pytest
import torch
from grpc import StatusCode
from smg_grpc_proto.generated import trtllm_service_pb2 as pb

from tests.support.adapters import peft_tokens
from tests.support.grpc_server import CONTEXT, ENDLESS, GrpcServer, chunks_of, failure_of, streamed_tokens
from tests.support.models import random_prompt, reference_model, reference_tokens, save_tiny_model


def test_a_reply_whole_and_then_streamed_from_the_cache(server, model):
    prompt = random_prompt(70, seed=1)
    expected = reference_tokens(model, prompt)
    whole = server.complete(prompt)
    assert (list(whole.output_token_ids), whole.finish_reason) == (expected, "length")
    assert (whole.prompt_tokens, whole.completion_tokens, whole.cached_tokens) == (70, 8, 0)
    assert whole.WhichOneof("matched_stop") is None

    responses = list(server.generate(prompt, streaming=True, request_id="mine"))
    assert streamed_tokens(responses) == list(responses[-1].complete.output_token_ids) == expected
    assert [(each.completion_tokens, each.cached_tokens) for each in chunks_of(responses)] == [
        (count, 64) for count in range(1, 9)
    ]
    assert {each.request_id for each in responses} == {"mine"}


def test_only_equal_salts_share_and_zero_is_a_salt(server):
    prompt = random_prompt(70, seed=2)
    assert [server.complete(prompt, 1, cache_salt_id=salt).cached_tokens for salt in (None, 0, 7, 7)] == [0, 0, 0, 64]


def test_a_task_id_picks_the_adapter_of_that_name(server, model, adapter):
    prompt = random_prompt(70, seed=9)
    base, adapted = server.complete(prompt), server.complete(prompt, lora_config={"task_id": 7})
    assert list(base.output_token_ids) != list(adapted.output_token_ids) == peft_tokens(model, adapter, prompt)
    assert adapted.cached_tokens == 0


def test_sequences_differ_and_the_first_is_what_the_seed_gives_alone(server):
    prompt, sampling = random_prompt(70, seed=3), {"temperature": 1.0, "seed": 2**64 - 2}
    responses = list(server.generate(prompt, streaming=True, sampling_config=sampling | {"num_return_sequences": 3}))
    ends = {each.complete.sequence_index: each.complete for each in responses if each.HasField("complete")}
    assert all(streamed_tokens(responses, index) == list(ends[index].output_token_ids) for index in range(3))
    assert ends[0].output_token_ids == server.complete(prompt, sampling_config=sampling).output_token_ids
    assert len({tuple(end.output_token_ids) for end in ends.values()}) == 3
    assert {end.cached_tokens for end in ends.values()} == {0}


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}])
def test_sampling_that_leaves_one_token_is_greedy(server, model, narrow):
    prompt = random_prompt(9, seed=4)
    reply = server.complete(prompt, sampling_config={"temperature": 2.0, "beam_width": 1, **narrow})
    assert list(reply.output_token_ids) == reference_tokens(model, prompt)


def test_logprobs_of_the_reply_and_of_the_prompt(server, model):
    prompt = random_prompt(12, seed=5)
    responses = list(server.generate(prompt, 4, streaming=True, output_config={"logprobs": 2, "prompt_logprobs": 2}))
    reply = responses[-1].complete
    tokens = [*prompt, *reply.output_token_ids]
    with torch.no_grad():
        expected = reference_model(model)(torch.tensor([tokens])).logits[0].log_softmax(-1)
    for row, token, given in zip(expected[:-1], tokens[1:], [*reply.prompt_logprobs, *reply.logprobs], strict=True):
        assert (given.token_id, given.logprob) == (token, pytest.approx(row[token].item(), abs=1e-3))
        assert [top.token_id for top in given.top_logprobs] == row.topk(2).indices.tolist()
    assert [each for chunk in chunks_of(responses) for each in chunk.logprobs] == list(reply.logprobs)


def test_bias_bans_and_penalties(server, model, tokenizer):
    prompt, bias = random_prompt(9, seed=6), [0.0] * len(tokenizer)
    [best] = reference_tokens(model, prompt, 1)
    reply = server.complete(prompt, 1, bad_token_ids=[best], output_config={"logprobs": 2})
    assert [top.token_id for top in reply.logprobs[0].top_logprobs] == [best, *reply.output_token_ids]

    bias[77], bias[78], bias[79] = 100, 70, -float("inf")
    assert list(server.complete(prompt, 2, embedding_bias=bias).output_token_ids) == [77, 77]
    penalised = server.complete(prompt, 30, embedding_bias=bias, sampling_config={"frequency_penalty": 2})
    assert set(penalised.output_token_ids) == {77, 78}


@pytest.mark.parametrize("keeps_stop", [False, True])
def test_a_stop_token(server, model, keeps_stop):
    prompt = random_prompt(9, seed=7)
    tokens = reference_tokens(model, prompt, 4)
    responses = list(
        server.generate(prompt, streaming=True, stop_token_ids=tokens[3:], include_stop_token_in_output=keeps_stop)
    )
    reply = responses[-1].complete
    assert streamed_tokens(responses) == list(reply.output_token_ids) == tokens[: 3 + keeps_stop]
    assert (reply.finish_reason, reply.matched_token_id, reply.completion_tokens) == ("stop", tokens[3], 4)


@pytest.mark.parametrize(("skipped_chars", "keeps_stop", "count"), [(0, False, 3), (0, True, 5), (1, False, 5)])
def test_a_stop_string_is_left_out_unless_it_starts_inside_a_token(
    server, model, tokenizer, skipped_chars, keeps_stop, count
):
    prompt = random_prompt(9, seed=7)
    tokens = reference_tokens(model, prompt)
    stop, false_start = tokenizer.decode(tokens[3:5])[skipped_chars:], tokenizer.decode(tokens[:2]) + "never"
    responses = list(
        server.generate(prompt, streaming=True, stop=[false_start, stop], include_stop_token_in_output=keeps_stop)
    )
    reply = responses[-1].complete
    assert streamed_tokens(responses) == list(reply.output_token_ids) == tokens[:count]
    assert (reply.finish_reason, reply.matched_stop_str) == ("stop", stop)


def test_the_start_of_a_stop_string_is_sent_if_the_reply_ends_there(server, model, tokenizer):
    prompt = random_prompt(9, seed=7)
    tokens = reference_tokens(model, prompt)
    assert (
        streamed_tokens(server.generate(prompt, streaming=True, stop=[tokenizer.decode(tokens[6:]) + "never"]))
        == tokens
    )


def test_max_tokens_may_reach_beyond_the_context(server, model):
    prompt = random_prompt(9, seed=7)
    tokens = reference_tokens(model, prompt, 4)
    assert list(server.complete(prompt, 2 * CONTEXT, stop_token_ids=tokens[3:]).output_token_ids) == tokens[:3]


SCHEMA = {
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
    "type": "object",
}


@pytest.mark.parametrize(
    ("kind", "guide", "pattern"),
    [
        ("JSON", "", r"(?s)\{.*"),
        ("JSON_SCHEMA", json.dumps(SCHEMA), r'\{\s*"ok"\s*:\s*(true|false)\s*\}'),
        ("REGEX", "[0-9]{3}-[a-c]{2}", "[0-9]{3}-[a-c]{2}"),
        ("EBNF_GRAMMAR", 'root ::= ("yes" | "no") "!"', "(yes|no)!"),
    ],
)
def test_guided_decoding(server, tokenizer, kind, guide, pattern):
    guided = {"guide_type": f"GUIDE_TYPE_{kind}", "guide": guide}
    reply = server.complete(random_prompt(9, seed=8), 200, ignore_eos=False, guided_decoding=guided)
    assert re.fullmatch(pattern, tokenizer.decode(list(reply.output_token_ids)))


def test_retention_and_times(server):
    retention = {"config_json": json.dumps({"token_range_retention_configs": [{"priority": 90}]})}
    times = server.complete([3], kv_cache_retention=retention, output_config={"return_perf_metrics": True}).perf_metrics
    assert 0 < times.arrival_time < times.first_token_time < times.last_token_time


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tokenized": {}}, "tokenized.input_token_ids: the prompt is empty"),
        ({"tokenized": {"input_token_ids": [2**32 - 1]}}, "outside the vocabulary"),
        ({"tokenized": {"input_token_ids": [3] * CONTEXT}}, f"maximum context length is {CONTEXT} tokens"),
        ({"max_tokens": 0}, "max_tokens must be an integer of at least 1"),
        ({"request_id": "x" * 2000}, "request_id: 2000 characters"),
        ({"sampling_config": {"beam_width": 2}}, "sampling_config.beam_width: beam search is not supported"),
        ({"sampling_config": {"num_return_sequences": 2**32 - 1}}, "more than the limit of 128"),
        ({"sampling_config": {"temperature": float("nan")}}, "temperature must be"),
        ({"output_config": {"logprobs": 21}}, "logprobs must be"),
        ({"output_config": {"return_context_logits": True}}, "returning logits is not supported"),
        ({"bad": ["word"]}, "bad: banning words"),
        ({"embedding_bias": [1.0]}, "embedding_bias: it has 1 values"),
        ({"lora_config": {"task_id": 3}}, "lora_config.task_id: there is no adapter '3'"),
        ({"multimodal_input": {"image_data": [b"png"]}}, "an image over gRPC is not supported"),
        ({"disaggregated_params": {"request_type": 1}}, "a hand-off over gRPC is not supported"),
        ({"kv_cache_retention": {"config_json": "["}}, "kv_cache_retention.config_json: Invalid JSON"),
        ({"kv_cache_retention": {"config_json": '{"decode_retention_priority": 101}'}}, "from 0 to 100"),
        ({"guided_decoding": {}}, "guided_decoding: guide_type must be"),
        ({"guided_decoding": {"guide_type": 2, "guide": "{"}}, "the schema is not valid JSON"),
        ({"guided_decoding": {"guide_type": 2, "guide": "[1]"}}, "the schema is not a JSON object"),
        ({"guided_decoding": {"guide_type": 3, "guide": "(" + "😀" * 9000}}, "guided_decoding: cannot follow"),
        ({"guided_decoding": {"guide_type": 4, "guide": "root ::= " + "(" * 9000}}, "cannot read this GBNF"),
        ({"guided_decoding": {"guide_type": 5, "guide": "{}"}}, "structural tags are not supported"),
    ],
)
def test_a_refusal_names_its_cause(server, fields, words):
    code, details = failure_of(server.generate([3], **fields))
    assert code == StatusCode.INVALID_ARGUMENT
    assert words in details


def test_a_message_past_the_limit_is_refused(server):
    code, _ = failure_of(server.generate([3], tokenized={"input_token_ids": [3], "original_text": "x" * (17 << 20)}))
    assert code == StatusCode.RESOURCE_EXHAUSTED


def test_abort_ends_every_sequence_and_frees_the_engine(server):
    responses = server.generate(
        [3], ENDLESS, streaming=True, request_id="long", sampling_config={"num_return_sequences": 2}
    )
    next(responses)
    assert not server.stub.Abort(pb.AbortRequest(request_id="other")).success
    assert server.stub.Abort(pb.AbortRequest(request_id="long")).success
    assert failure_of(responses) == (StatusCode.CANCELLED, "the request was aborted")
    assert not server.stub.Abort(pb.AbortRequest(request_id="long")).success
    assert server.complete([4]).completion_tokens == 8


def test_a_client_that_leaves_frees_the_engine(server):
    responses = server.generate([3], ENDLESS, streaming=True)
    next(responses)
    responses.cancel()
    assert server.complete([4]).completion_tokens == 8
    assert "Traceback" not in server.process.log_file.read_text()


def test_the_prompts_scores_are_limited_over_all_sequences(server):
    fields = {"sampling_config": {"num_return_sequences": 100}, "output_config": {"prompt_logprobs": 20}}
    code, details = failure_of(server.generate([3] * 1000, **fields))
    assert (code, details.startswith("prompt_logprobs: scoring")) == (StatusCode.INVALID_ARGUMENT, True)


def test_a_seed_of_minus_one_is_random(server):
    config = {"temperature": 5, "seed": 2**64 - 1}
    assert len({tuple(server.complete([3], sampling_config=config).output_token_ids) for _ in range(2)}) == 2


def test_a_checkpoint_that_asks_for_draws_gets_them(cluster, tmp_path):
    folder = save_tiny_model(tmp_path)
    (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 5.0, "top_k": 50}')
    server = GrpcServer(cluster, folder).wait_ready()
    configs = [{}, {"temperature": 5, "top_k": 50}, {"temperature": 0}]
    default, spelt, greedy = (server.complete([3], sampling_config={"seed": 1, **each}) for each in configs)
    server.process.stop()
    assert default.output_token_ids == spelt.output_token_ids != greedy.output_token_ids
    assert list(greedy.output_token_ids) == reference_tokens(folder, [3])
