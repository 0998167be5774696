"""OpenEngine's services, through a generated client and against transformers."""

import json
import re
import signal
import subprocess
import sys

import grpc
import pytest
import torch
from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from kvrelay.bench.cluster import Cluster, free_port
from tests.support import images
from tests.support.adapters import peft_tokens
from tests.support.events import PROMPTS, SMALL_CACHE, Index
from tests.support.grpc_server import CONTEXT, ENDLESS, failure_of
from tests.support.models import random_prompt, reference_model, reference_tokens
from tests.support.openengine import OpenEngineServer, Reply, generate_bindings
from tests.support.servers import MODEL_NAME, engine_process, paused
from tests.support.waiting import eventually

KEY = [("authorization", "Bearer secret")]


@pytest.fixture(scope="module")
def pb(tmp_path_factory):
    return generate_bindings(tmp_path_factory.mktemp("bindings"))


@pytest.fixture(scope="module")
def engine(pb, model, adapter, settings):
    """It runs one request at a time, so one that is left running shows."""
    with Cluster() as cluster:
        flags = "--lora", f"tuned={adapter}"
        yield OpenEngineServer(pb, cluster, model, *flags, max_batch_size=1, **settings).wait_ready()


def refusal_of(call, *arguments, **fields):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **fields)
    return caught.value.code(), caught.value.details()


def test_it_streams_what_another_server_left_in_the_pool(pb, engine, server, model, tokenizer):
    prompt = random_prompt(257, seed=200)
    assert server.complete(prompt).cached_tokens == 0
    reply, expected = engine.complete(prompt), reference_tokens(model, prompt)
    assert [[each.token_id for each in response.token.tokens] for response in reply.responses[:-1]] == [
        [token] for token in expected
    ]
    assert (reply.text(), reply.finished[0].reason) == (tokenizer.decode(expected), pb.FINISH_REASON_LENGTH)
    assert reply.usage == pb.Usage(prompt_tokens=257, completion_tokens=8, total_tokens=265, cached_prompt_tokens=256)


def test_a_salt_and_an_adapter_each_keep_their_pages_apart(engine, model, adapter):
    prompt = random_prompt(65, seed=201)
    plain, tuned = reference_tokens(model, prompt), peft_tokens(model, adapter, prompt)
    cases = [({}, plain), ({"kv": {"cache_salt": "a"}}, plain), ({"lora_name": "tuned"}, tuned)]
    for cached in (0, 64):
        for fields, expected in cases:
            reply = engine.complete(prompt, **fields)
            assert (reply.tokens(), reply.usage.cached_prompt_tokens) == (expected, cached)
    assert [(each.lora_name, each.source_path) for each in engine.call("ListLoras").adapters] == [
        ("tuned", str(adapter))
    ]


def test_an_adapter_is_loaded_and_unloaded(pb, model, adapter):
    prompt, asked = random_prompt(65, seed=202), {"lora_id": 7, "lora_name": "late", "source_path": str(adapter)}
    with Cluster() as cluster:
        engine = OpenEngineServer(pb, cluster, model, "--lora-root", str(adapter)).wait_ready()
        assert engine.call("GetModelInfo").supports_lora and engine.call("GetServerInfo").capacity.max_loras == 4
        assert [engine.call("LoadLora", adapter=asked).already_loaded for _ in range(2)] == [False, True]
        replies = [engine.complete(prompt, lora_name="late") for _ in range(2)]
        assert [each.tokens() for each in replies] == [peft_tokens(model, adapter, prompt)] * 2
        assert [each.usage.cached_prompt_tokens for each in replies] == [0, 64]

        other = {"lora_id": 8, "lora_name": "other", "source_path": str(adapter / "absent")}
        for change, code in [
            *(({name: value}, StatusCode.ALREADY_EXISTS) for name, value in asked.items()),
            ({}, StatusCode.NOT_FOUND),
            ({"lora_id": 0}, StatusCode.INVALID_ARGUMENT),
            ({"source_path": "."}, StatusCode.INVALID_ARGUMENT),
            ({"source_path": str(model)}, StatusCode.INVALID_ARGUMENT),
        ]:
            assert refusal_of(engine.call, "LoadLora", adapter=other | change)[0] == code, change

        (listed,) = engine.call("ListLoras").adapters
        assert listed == engine.call("UnloadLora", lora_name="late").adapter == pb.LoraAdapter(**asked)
        assert refusal_of(engine.call, "UnloadLora", lora_name="late")[0] == StatusCode.NOT_FOUND
        assert failure_of(engine.generate(prompt, lora_name="late"))[0] == StatusCode.NOT_FOUND


def test_a_prompt_may_be_text_and_a_reply_may_have_none(engine, model, tokenizer):
    expected = reference_tokens(model, tokenizer.encode("Grüße aus Paris"))
    assert engine.complete("Grüße aus Paris").tokens() == expected
    reply = engine.complete("Grüße aus Paris", extra={"detokenize": False, "unknown": 1})
    assert (reply.tokens(), reply.text(), {each.token for each in reply.infos()}) == (expected, "", {""})


@pytest.mark.parametrize("keeps", [False, True])
def test_a_stop_is_named_and_is_left_out_unless_asked_for(pb, engine, model, tokenizer, keeps):
    prompt = random_prompt(20, seed=202)
    tokens = reference_tokens(model, prompt)
    end = next(at for at in range(2, 8) if tokens[at] not in tokens[:at])
    for match in ({"stop_token_id": tokens[end]}, {"stop_text": tokenizer.decode(tokens[end])}):
        reply = engine.complete(prompt, stopping={"conditions": [match], "include_stop_in_output": keeps})
        assert (reply.tokens(), reply.text()) == (tokens[: end + keeps], tokenizer.decode(tokens[: end + keeps]))
        assert (reply.finished[0].reason, reply.finished[0].stop_match) == (
            pb.FINISH_REASON_STOP,
            pb.StopMatch(**match),
        )


def test_logprobs_and_ranks_are_those_of_transformers(engine, model):
    prompt, two = random_prompt(12, seed=203), {"top_n": 2}
    wanted = {"return_prompt_logprobs": True, "return_output_logprobs": True}
    reply = engine.complete(prompt, 3, response={**wanted, "prompt_candidates": two, "output_candidates": two})
    first, *scored = [*reply.responses[0].prompt.tokens, *reply.infos()]
    assert (first.token_id, first.HasField("logprob"), first.HasField("rank")) == (prompt[0], False, False)
    assert [each.token_id for each in scored] == prompt[1:] + reference_tokens(model, prompt, 3)
    with torch.no_grad():
        rows = reference_model(model)(torch.tensor([prompt + reply.tokens()[:-1]])).logits[0].log_softmax(-1)
    for info, row in zip(scored, rows, strict=True):
        assert info.logprob == pytest.approx(row[info.token_id].item(), abs=1e-3)
        assert info.rank == pytest.approx((row >= row[info.token_id]).sum().item(), rel=1e-2)
        assert [(each.rank, each.token_id) for each in info.candidates] == [*enumerate(row.topk(2)[1].tolist(), 1)]


def test_several_sequences_differ_and_a_seed_repeats_them(engine):
    sampling = {"temperature": 1, "seed": 2**64 - 1, "num_sequences": 3}
    first, again = (engine.complete(random_prompt(40, seed=204), sampling=sampling) for _ in range(2))
    assert [first.tokens(index) for index in range(3)] == [again.tokens(index) for index in range(3)]
    assert len({tuple(first.tokens(index)) for index in range(3)}) == len(first.finished) == 3
    assert (first.usage.prompt_tokens, first.usage.completion_tokens) == (40, 24)


@pytest.mark.parametrize(
    ("guided", "pattern"),
    [
        ({"regex": "[ab]{3}"}, "[ab]{3}"),
        ({"choice": {"choices": ["yes", "no"]}}, "yes|no"),
        ({"ebnf_grammar": 'root ::= "x" | "yz"', "backend": "llguidance"}, "x|yz"),
        ({"json_schema": json.dumps({"enum": [12, 34]})}, "12|34"),
    ],
)
def test_a_guide_is_followed_to_the_models_own_end(engine, model, guided, pattern):
    reply = engine.complete([3], 20, guided=guided, stopping={"ignore_eos": False})
    assert re.fullmatch(pattern, reply.text())
    assert reply.finished[0].stop_match.WhichOneof("match") == "eos_token_id"


def test_an_abort_ends_running_and_queued_requests_with_an_event(pb, engine):
    def abort(**target):
        return pb.AbortStatus.Name(engine.call("Abort", **target).status).removeprefix("ABORT_STATUS_")

    def load():
        now = engine.call("GetLoad")
        return now.running_requests, now.queued_requests, now.used_kv_blocks > 0

    running = engine.generate([3], ENDLESS, request_id="running", sampling={"num_sequences": 2})
    first = next(running)
    queued = engine.generate([4], request_id="queued")
    eventually(lambda: load() == (1, 2, True))
    assert failure_of(engine.generate([3], request_id="queued"))[0] == StatusCode.ALREADY_EXISTS

    assert abort(request_id="queued") == "ABORTED"
    reply = Reply(queued)
    assert (reply.tokens(), reply.finished[0].reason) == ([], pb.FINISH_REASON_CANCELLED)
    assert abort(all_requests={}) == "ABORTED"
    reply = Reply([first, *running])
    assert [each.reason for each in reply.finished.values()] == [pb.FINISH_REASON_CANCELLED] * 2
    assert reply.usage.completion_tokens == len(reply.tokens()) > 0
    eventually(lambda: load() == (0, 0, False))

    assert abort(request_id="running") == abort(all_requests={}) == "ALREADY_FINISHED"
    assert refusal_of(abort, request_id="never")[0] == StatusCode.NOT_FOUND
    assert refusal_of(abort)[0] == StatusCode.INVALID_ARGUMENT


def test_a_client_that_leaves_ends_its_request(engine):
    responses = engine.generate([3], ENDLESS)
    next(responses)
    responses.cancel()
    assert len(engine.complete([3]).tokens()) == 8


UNIMPLEMENTED, INVALID = StatusCode.UNIMPLEMENTED, StatusCode.INVALID_ARGUMENT
REFUSED = [
    (UNIMPLEMENTED, "kv.bypass_prefix_cache", {"kv": {"bypass_prefix_cache": True}}),
    (UNIMPLEMENTED, "response.prompt_logprob_start", {"response": {"prompt_logprob_start": 1}}),
    (UNIMPLEMENTED, "response.output_candidates.all", {"response": {"output_candidates": {"all": {}}}}),
    (UNIMPLEMENTED, "response.prompt_candidates.token_ids", {"response": {"prompt_candidates": {"token_ids": {}}}}),
    (UNIMPLEMENTED, "guided.structural_tag", {"guided": {"structural_tag": "{}"}}),
    (UNIMPLEMENTED, "guided.backend", {"guided": {"regex": "a", "backend": "xgrammar"}}),
    (UNIMPLEMENTED, "media", {"media": [{"raw_bytes": b"x"}]}),
    (UNIMPLEMENTED, "openengine-priority", {"metadata": [("openengine-priority", "5")]}),
    (INVALID, "openengine-priority", {"metadata": [("openengine-priority", "high")]}),
    (INVALID, "openengine-target-dp-rank", {"metadata": [("openengine-target-dp-rank", "1")]}),
    (INVALID, "openengine-routing-key", {"metadata": [("openengine-routing-key", "a")] * 2}),
    (INVALID, "request_id", {"request_id": ""}),
    (INVALID, "input", {"prompt": None}),
    (INVALID, "input", {"prompt": [10**6]}),
    (INVALID, "input", {"prompt": [3] * CONTEXT}),
    (INVALID, "stopping.max_tokens", {"max_tokens": 0}),
    (INVALID, "stopping.max_tokens", {"max_tokens": CONTEXT}),
    (INVALID, "stopping.conditions", {"stopping": {"conditions": [{}]}}),
    (INVALID, "sampling.num_sequences", {"sampling": {"num_sequences": 0}}),
    (INVALID, "sampling.top_p", {"sampling": {"top_p": float("nan")}}),
    (INVALID, "kv.cache_salt", {"kv": {"cache_salt": ""}}),
    (INVALID, "guided", {"guided": {"json_schema": "{"}}),
    (INVALID, "extra.detokenize", {"extra": {"detokenize": "no"}}),
    (INVALID, "extra.request_type", {"extra": {"request_type": "generation_only"}}),
    (StatusCode.NOT_FOUND, "model", {"model": "another"}),
    (StatusCode.NOT_FOUND, "lora_name", {"lora_name": "another"}),
    (StatusCode.FAILED_PRECONDITION, "extra.request_type", {"extra": {"request_type": "context_only"}}),
    (StatusCode.FAILED_PRECONDITION, "kv.session", {"kv": {"session": {"session_id": "a"}}}),
]


@pytest.mark.parametrize(("code", "name", "fields"), REFUSED, ids=[name for _, name, _ in REFUSED])
def test_a_refusal_names_the_field_and_comes_before_any_event(engine, code, name, fields):
    found, details = refusal_of(next, engine.generate(**{"prompt": [3], **fields}))
    assert (found, details.partition(": ")[0]) == (code, name)


def test_the_server_says_what_it_is_and_what_it_lacks(pb, engine):
    about, model = engine.call("GetServerInfo"), engine.call("GetModelInfo", model=MODEL_NAME)
    assert (about.engine_role, about.schema_revision) == (pb.ENGINE_ROLE_AGGREGATED, 1)
    assert (list(about.supported_models), about.kv_connector.enabled) == ([MODEL_NAME], False)
    assert (about.capacity.kv_block_size, about.capacity.total_kv_blocks) == (32, CONTEXT // 32)
    assert (model.max_context_length, model.supports_text_input, model.supports_multimodal) == (CONTEXT, True, False)
    assert engine.call("GetLoad", include_per_rank=True).ranks[0].total_kv_blocks == CONTEXT // 32
    assert not engine.call("GetKvEventSources").sources
    assert refusal_of(engine.call, "GetModelInfo", model="another")[0] == StatusCode.NOT_FOUND
    assert failure_of(engine.call("SubscribeKvEvents"))[0] == UNIMPLEMENTED
    assert {refusal_of(engine.call, name)[0] for name in ("LoadLora", "UnloadLora")} == {StatusCode.FAILED_PRECONDITION}

    health = engine.call("Health", include_inference_probe=True)
    assert [each.name for each in health.checks] == ["scheduler", "inference_probe", "kv_pool"]
    assert {health.state, *(each.state for each in health.checks)} == {pb.HEALTH_STATE_READY}
    assert engine.call("Health", role=pb.ENGINE_ROLE_PREFILL).state == pb.HEALTH_STATE_NOT_READY


def as_dict(event):
    if event.HasField("block_stored"):
        stored = event.block_stored
        return {
            "type": "BlockStored",
            "block_hashes": [each.value for each in stored.block_hashes],
            "parent_block_hash": stored.parent_block_hash.value or None,
            "token_ids": stored.token_ids,
            "block_size": stored.block_size,
        }
    hashes = [each.value for each in event.block_removed.block_hashes]
    return {"type": "BlockRemoved" if hashes else "AllBlocksCleared", "block_hashes": hashes}


def test_events_foretell_hits_and_a_stopping_server_ends_every_stream_with_an_event(pb, model):
    def read(stream, index):
        for event in (batch := next(stream).batch).events:
            index.apply(as_dict(event))
        return batch.sequence_number

    port, followed, joined = free_port(), Index(), Index()
    events = {"enable_kv_cache_events": True, "endpoint": f"tcp://127.0.0.1:{port}", "topic": "kv"}
    with Cluster() as cluster:
        settings = {"kv_cache_config": SMALL_CACHE, "kv_events_config": events, "shutdown_timeout": 3}
        server = OpenEngineServer(pb, cluster, model, **settings).wait_ready()
        sources = {each.transport: each.endpoint_addr for each in server.call("GetKvEventSources").sources}
        assert {name: f"{each.host}:{each.port}" for name, each in sources.items()} == {
            "zmq": f"127.0.0.1:{port}",
            "grpc": server.address,
        }
        stream = server.call("SubscribeKvEvents")
        for prompt in PROMPTS[:3]:
            server.complete(prompt, 1)
        assert [read(stream, followed) for _ in range(4)] == [0, 1, 2, 3]
        stream.cancel()
        for prompt in PROMPTS[3:]:
            server.complete(prompt, 1)
        stream = server.call("SubscribeKvEvents", start_sequence_number=4)
        assert [read(stream, followed) for _ in range(3)] == [4, 5, 6] and "BlockRemoved" in followed.kinds
        assert read(server.call("SubscribeKvEvents", include_snapshot=True), joined) == 6
        assert joined.prefixes == followed.prefixes
        assert server.complete(PROMPTS[1], 1).usage.cached_prompt_tokens // 32 * 32 == joined.hit(PROMPTS[1]) < 160

        watch = HealthStub(server.channel).Watch(HealthCheckRequest(), timeout=120)
        assert next(watch).status == HealthCheckResponse.SERVING
        with paused(engine_process(server)):
            waiting = server.generate([3], request_id="waiting")
            eventually(lambda: failure_of(server.generate(None, request_id="waiting"))[0] == StatusCode.ALREADY_EXISTS)
            server.process.popen.send_signal(signal.SIGTERM)
            assert [each.status for each in watch] == [HealthCheckResponse.NOT_SERVING]
            assert (server.call("Health").state, server.health("liveness")) == (pb.HEALTH_STATE_DRAINING, "SERVING")
            assert failure_of(server.generate([3]))[0] == StatusCode.UNAVAILABLE
            for error in (Reply(waiting).last.error, list(stream)[-1].error):
                assert (error.code, error.retryable) == (pb.ERROR_CODE_DRAINING, True)
        assert server.process.popen.wait(60) == 0 and "Traceback" not in server.process.log_tail()


def test_images_are_read_behind_the_api_key_until_the_engine_dies(pb, vlm):
    picture = images.picture()
    turn = [picture, "What is this?"]
    prompt, expected = images.template_ids(turn), images.reference_reply(vlm, turn)
    with Cluster() as cluster:
        server = OpenEngineServer(pb, cluster, vlm, "--api-key", "secret").wait_ready()
        sources = {"raw_bytes": images.file_of(picture)}, {"data_uri": images.data_url(picture)}
        first, second = (server.complete(prompt, metadata=KEY, media=[source]) for source in sources)
        assert first.tokens() == second.tokens() == expected
        assert (first.usage.cached_prompt_tokens, second.usage.cached_prompt_tokens >= 32) == (0, True)
        for code, item in ((UNIMPLEMENTED, {"modality": pb.MODALITY_AUDIO}), (INVALID, {"raw_bytes": b"no image"})):
            found, details = failure_of(server.generate(prompt, metadata=KEY, media=[item]))
            assert (found, details[:5]) == (code, "media")

        assert failure_of(server.generate([3]))[0] == StatusCode.UNAUTHENTICATED
        assert refusal_of(server.call, "Abort", all_requests={})[0] == StatusCode.UNAUTHENTICATED
        assert failure_of(server.call("SubscribeKvEvents"))[0] == StatusCode.UNAUTHENTICATED

        engine = engine_process(server)
        responses = server.generate([3], None, KEY)
        first = next(responses)
        engine.kill()
        error = Reply([first, *responses]).last.error
        assert (error.code, "signal 9" in error.message) == (pb.ERROR_CODE_INTERNAL, True)
        assert server.process.popen.wait(60) == 1


@pytest.mark.mooncake
def test_a_session_moves_a_prompt_to_another_server_or_is_released(pb, model):
    def prefill(prompt):
        [response] = context.generate(prompt, extra={"request_type": "context_only"})
        assert (response.usage.prompt_tokens, context.call("GetLoad").active_kv_sessions) == (len(prompt), 1)
        return response.prefill_ready.kv_session

    def is_released():
        return eventually(lambda: not context.call("GetLoad").active_kv_sessions)

    with Cluster({"KVRELAY_HANDOFF_SECRET": "a secret that only these servers share"}) as cluster:
        settings = {"cache_transceiver_config": {"kv_transfer_timeout_ms": 600_000}}
        context, generation = [OpenEngineServer(pb, cluster, model, **settings) for _ in range(2)]
        assert context.wait_ready().call("GetServerInfo").kv_connector.supports_abort_cleanup
        session = prefill(prompt := random_prompt(129, seed=205))
        assert generation.wait_ready().complete(prompt, kv={"session": session}).tokens() == reference_tokens(
            model, prompt
        )
        assert is_released()

        session = prefill(random_prompt(129, seed=206))
        assert context.call("Abort", kv_session=session).status == pb.ABORT_STATUS_ABORTED and is_released()
        session.session_id = session.session_id.swapcase()
        code, details = failure_of(generation.generate(prompt, kv={"session": session}))
        assert (code, details[:11]) == (INVALID, "kv.session:")


def test_without_the_bindings_the_server_says_where_to_get_them():
    script = "import sys; sys.modules['openengine'] = None; from kvrelay.cli.main import main; main()"
    command = [sys.executable, "-c", script, "serve", "any", "--grpc-protocol", "openengine"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith("error: --grpc-protocol openengine needs OpenEngine's Python bindings")
