"""One tenant can neither empty another's cache, nor land in a shared one by accident."""

import httpx
import openai
import pytest
from grpc import StatusCode

from kvrelay import LLM
from kvrelay.bench.cluster import Cluster
from kvrelay.errors import RequestError
from tests.support.grpc_server import GrpcServer, failure_of
from tests.support.models import random_prompt, save_tiny_model
from tests.support.servers import cached, chat, complete, start_server
from tests.support.templates import TAGGED, save_sentencepiece

PROMPT = random_prompt(65, seed=900)


@pytest.mark.parametrize(
    ("sent", "param"),
    [
        ({"json": {"cache_salt": "t2"}}, "cache_salt"),
        ({"json": {"cache_salt": None}}, "cache_salt"),
        ({"json": {"tenant": "t2"}}, "tenant"),
        ({"headers": {"x-cache-salt": "t2"}}, "x-cache-salt"),
        ({"params": {"cache_salt": "t2"}}, "cache_salt"),
        ({"data": {"cache_salt": "t2"}}, None),
    ],
)
def test_a_reset_for_one_tenant_empties_no_other(tiny, sent, param):
    complete(tiny, PROMPT, cache_salt="t1")
    tiny.client.wait_for_saves()
    reply = httpx.post(f"{tiny.url}/reset_prefix_cache", **sent)
    assert cached(complete(tiny, PROMPT, cache_salt="t1")) == {"device": 64}
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize("body", [b"", b"{}\n"])
def test_a_reset_with_no_arguments_empties_the_cache(tiny, body):
    complete(tiny, PROMPT, cache_salt="t1")
    tiny.client.wait_for_saves()
    httpx.post(f"{tiny.url}/reset_prefix_cache", content=body).raise_for_status()
    assert cached(complete(tiny, PROMPT, cache_salt="t1")) == {"pool": 64}


@pytest.fixture(scope="module")
def words_model(tmp_path_factory):
    return save_sentencepiece(save_tiny_model(tmp_path_factory.mktemp("words")), TAGGED)


def test_a_salt_can_be_required_over_http_and_through_the_router(words_model):
    with Cluster() as cluster:
        server = start_server(cluster, words_model, require_cache_salt=True).wait_ready()
        router = cluster.start_router([server]).wait_ready()
        for salt, way in (("a", server), ("b", router)):
            for ask, fields in ((complete, {"prompt": PROMPT}), (chat, {}), (chat, {"stream": True})):
                with pytest.raises(openai.BadRequestError, match="require_cache_salt") as caught:
                    ask(way, **fields)
                assert caught.value.param == "cache_salt"
            assert cached(complete(way, PROMPT, cache_salt=salt)) == {}
            assert cached(complete(way, PROMPT, headers={"x-cache-salt": salt})) == {"device": 64}
        with pytest.raises(openai.BadRequestError) as caught:
            complete(router, [9] * 5000, cache_salt="a")
        assert caught.value.code == "context_length_exceeded"


def test_a_salt_can_be_required_over_grpc(words_model):
    with Cluster() as cluster:
        server = GrpcServer(cluster, words_model, require_cache_salt=True).wait_ready()
        code, details = failure_of(server.generate(PROMPT))
        assert (code, details.partition(" is set")[0]) == (
            StatusCode.INVALID_ARGUMENT,
            "cache_salt_id: require_cache_salt",
        )
        assert [server.complete(PROMPT, cache_salt_id=salt).cached_tokens for salt in (0, 1, 0)] == [0, 0, 64]


def test_a_salt_can_be_required_in_python(words_model):
    with LLM(words_model, device="cpu", kv_cache_config={"max_tokens": 512}, require_cache_salt=True) as llm:
        for ask, prompt in ((llm.generate, PROMPT), (llm.chat, [{"role": "user", "content": "w10"}])):
            with pytest.raises(RequestError, match="require_cache_salt"):
                ask(prompt)
        assert [llm.generate(PROMPT, cache_salt="a").cached_tokens for _ in range(2)] == [0, 64]
