"""The information calls, the API key, and how a server ends."""

import hashlib
import io
import signal
import socket
import zipfile

import grpc
import pytest
from grpc import StatusCode
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import trtllm_service_pb2 as pb
from transformers import AutoTokenizer

import kvrelay
from kvrelay.bench.cluster import Cluster
from tests.support.grpc_server import CONTEXT, ENDLESS, GrpcServer, failure_of
from tests.support.models import random_prompt, reference_tokens
from tests.support.servers import MODEL_NAME, engine_process, paused
from tests.support.waiting import eventually

KEY = [("authorization", "Bearer secret")]


@pytest.fixture(scope="module")
def doomed(model, settings):
    """Servers that one test each may end. They load together."""
    with Cluster() as cluster:
        yield {
            "open": GrpcServer(cluster, model, shutdown_timeout=1, **settings),
            "guarded": GrpcServer(cluster, model, "--api-key", "secret", **settings),
        }


def assert_exits(server, engine, code):
    assert server.process.popen.wait(60) == code, server.process.log_tail()
    assert not engine.is_running()
    assert "Traceback" not in server.process.log_tail()


def test_the_model_and_the_server_are_described(server, tokenizer):
    assert server.stub.GetModelInfo(pb.GetModelInfoRequest()) == pb.GetModelInfoResponse(
        model_id=MODEL_NAME,
        max_input_len=CONTEXT - 1,
        max_seq_len=CONTEXT,
        max_batch_size=1,
        vocab_size=len(tokenizer),
        hidden_size=64,
        num_layers=2,
        num_heads=4,
        supported_features=["guided_decoding", "lora"],
    )
    about = server.stub.GetServerInfo(pb.GetServerInfoRequest())
    assert (about.version, about.tensor_parallel_size, about.world_size) == (kvrelay.__version__, 1, 1)


def test_the_tokenizer_can_be_rebuilt_from_what_is_sent(server, tokenizer, tmp_path):
    chunks = list(server.stub.GetTokenizer(common_pb2.GetTokenizerRequest()))
    data = b"".join(chunk.data for chunk in chunks)
    assert [chunk.sha256 for chunk in chunks] == [""] * (len(chunks) - 1) + [hashlib.sha256(data).hexdigest()]
    zipfile.ZipFile(io.BytesIO(data)).extractall(tmp_path)
    chat = [{"role": "user", "content": "Grüße"}]
    assert AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(chat) == tokenizer.apply_chat_template(chat)
    assert not list(tmp_path.glob("*.safetensors"))


def test_embeddings_and_cache_events_that_are_off_are_unimplemented(server):
    assert server.stub.Embed.future(pb.EmbedRequest()).code() == StatusCode.UNIMPLEMENTED
    events = server.stub.SubscribeKvEvents(common_pb2.SubscribeKvEventsRequest())
    assert failure_of(events) == (StatusCode.UNIMPLEMENTED, "cache events are off; kv_events_config turns them on")


def test_the_port_is_not_shared(server):
    with pytest.raises(OSError, match="in use"):
        socket.create_server(("127.0.0.1", int(server.server.url.rpartition(":")[2])), reuse_port=True)


def test_sigterm_ends_an_open_stream_and_another_server_finds_its_prompt(doomed, server, model):
    first, prompt = doomed["open"].wait_ready(), random_prompt(257, seed=100)
    engine = engine_process(first)
    responses = first.generate(prompt, ENDLESS, streaming=True)
    assert next(responses).chunk.cached_tokens == 0
    first.process.popen.send_signal(signal.SIGTERM)
    assert failure_of(responses) == (StatusCode.UNAVAILABLE, "the server is shutting down")
    assert_exits(first, engine, 0)

    reply = server.complete(prompt)
    assert (list(reply.output_token_ids), reply.cached_tokens) == (reference_tokens(model, prompt), 256)


def test_sigterm_refuses_new_work_and_lets_a_running_reply_end(model, settings):
    with Cluster() as cluster:
        server = GrpcServer(cluster, model, **settings).wait_ready()
        engine = engine_process(server)
        responses = server.generate([3], 1000, streaming=True)
        next(responses)
        with paused(engine):
            server.process.popen.send_signal(signal.SIGTERM)
            eventually(lambda: server.health() != "OK")
            assert server.health() == "UNAVAILABLE"
            assert failure_of(server.generate([3])) == (StatusCode.UNAVAILABLE, "the server is shutting down")
        assert list(responses)[-1].complete.completion_tokens == 1000
        assert_exits(server, engine, 0)


@pytest.mark.parametrize("metadata", [None, [("authorization", "Bearer wrong")], [("authorization", "secret")]])
def test_the_api_key_guards_all_but_health(doomed, metadata):
    guarded = doomed["guarded"].wait_ready()
    methods = {method.name for method in pb.DESCRIPTOR.services_by_name["TrtllmService"].methods} - {"HealthCheck"}
    for name in methods:
        with pytest.raises(grpc.RpcError) as caught:
            list(guarded.channel.unary_stream(f"/trtllm.TrtllmService/{name}")(b"", metadata=metadata, timeout=60))
        assert caught.value.code() == StatusCode.UNAUTHENTICATED
    assert guarded.complete([3], metadata=KEY).completion_tokens == 8


def test_the_engines_death_fails_requests_and_health_and_the_process(doomed):
    guarded = doomed["guarded"].wait_ready()
    engine = engine_process(guarded)
    responses = guarded.generate([3], ENDLESS, KEY, streaming=True)
    next(responses)
    engine.kill()
    code, details = failure_of(responses)
    assert (code, "signal 9" in details) == (StatusCode.UNAVAILABLE, True)
    assert guarded.health() != "OK"
    assert_exits(guarded, engine, 1)
