"""Servers that come and go, and what the router learns of each."""

import asyncio
import socket
from types import SimpleNamespace

import pytest

from kvrelay.router import cache_size, members
from kvrelay.router.run import base_urls
from tests.router.mocks import Handler, MockServer, read_until
from tests.support.waiting import eventually


@pytest.fixture
def addresses(monkeypatch):
    """What every name resolves to."""
    found = set()

    async def resolve(host):
        if not found:
            raise socket.gaierror(socket.EAI_NONAME, "not known")
        return set(found)

    monkeypatch.setattr(members, "addresses_of", resolve)
    monkeypatch.setattr(members, "RESOLVE_INTERVAL_S", 0.02)
    return found


def test_a_name_is_followed_and_a_server_that_leaves_ends_its_reply(mock, route, cleanup, addresses, caplog):
    a = mock("a", Handler.pause_after_a_token)
    cleanup.callback(MockServer("b", Handler.answer, ("127.0.0.2", a.server_port)).stop)
    client = route(SimpleNamespace(url=f"dns+http://servers.test:{a.server_port}"), policy="cache-aware")
    assert client.complete().status_code == 503

    addresses.add("127.0.0.1")
    eventually(lambda: client.get("/health").is_success)
    with client.open_request(stream=True) as stream:
        read_until(stream, b"choices")
        addresses ^= {"127.0.0.1", "127.0.0.2"}
        eventually(lambda: client.metric("server_up") == 2)
        assert [client.who_answers() for _ in range(3)] == ["b"] * 3
        a.may_go_on.set()
        assert b"error" not in read_until(stream, b"[DONE]")
    eventually(lambda: a.url not in client.get("/metrics").text)

    addresses.clear()
    eventually(lambda: caplog.text.count("cannot resolve servers.test") == 2)
    assert client.who_answers() == "b"


def test_a_name_with_both_families_is_one_server():
    assert asyncio.run(members.addresses_of("localhost")) == {"127.0.0.1"}
    assert base_urls(["dns+http://localhost:8000/v1"]) == ["dns+http://localhost:8000"]


def test_a_prompt_follows_its_retry_and_is_forgotten_when_its_server_restarts(mock, route, cleanup, quick_checks):
    a, b = mock("a", Handler.drop), mock("b")
    client = route(a, b, policy="cache-aware")
    assert (client.who_answers(prompt="x" * 999), len(a.requests)) == ("b", 1)
    a.behave = Handler.answer
    eventually(lambda: client.metric("server_up") == 2)
    assert client.who_answers(prompt="x" * 1200, stream=True) == "b"

    b.stop()
    eventually(lambda: client.metric("server_up") == 1)
    cleanup.callback(MockServer("b", Handler.answer, b.server_address).stop)
    eventually(lambda: client.metric("server_up") == 2)
    assert client.who_answers(prompt="x" * 1200) == "a"


def test_the_size_of_a_cache_is_read_from_kvrelay_and_from_vllm():
    line = b'vllm:cache_config_info{block_size="16",engine="%d",num_gpu_blocks="100"} 1.0\n'
    assert cache_size.from_metrics(b"other 1\n" + line % 0 + line % 1) == 3200
    assert cache_size.from_models(b'{"data": [{"engine": {"cache_tokens": 4096}}]}') == 4096
    for page in (b"", b"\xff", b"[]", b'{"data": [{"engine": null}]}', line.replace(b"100", b"None")):
        assert [read(page) for read in cache_size.SOURCES.values()] == [0, 0]
