"""`kvrelay router` as a process."""

import subprocess
import sys
from contextlib import closing

import httpx
import pytest
from typer.testing import CliRunner

from kvrelay.bench.cluster import Cluster, free_port
from kvrelay.cli.main import app
from kvrelay.system.sizes import MIB
from kvrelay.web.listener import Listener
from tests.router.mocks import Handler, RouterClient, read_until
from tests.support.models import random_prompt, reference_tokens
from tests.support.servers import MODEL_NAME, cached, complete, sdk, start_server, token_ids
from tests.support.waiting import eventually


def test_two_real_servers_that_share_a_pool(llama):
    prompt = random_prompt(100)
    expected = reference_tokens(llama, prompt)
    with Cluster() as cluster:
        pool = cluster.start_pool("folder", 64 * MIB)
        a, b = [start_server(cluster, llama, name=name, **pool) for name in "ab"]
        router = cluster.start_router([a.wait_ready(), b.wait_ready()]).wait_ready()
        assert [model.id for model in sdk(router).models.list()] == [MODEL_NAME]

        replies = [complete(router, prompt, headers={"x-cache-salt": salt}) for salt in "abba"]
        assert [token_ids(reply) for reply in replies] == [expected] * 4
        assert [cached(reply) for reply in replies] == [{}, {}, {"device": 96}, {"device": 96}]
        assert [each.client.metrics()["generation_tokens_total"] for each in (a, b)] == [16, 16]

        a.client.wait_for_saves()
        a.process.stop()
        *chunks, last = complete(router, prompt, stream=True, stream_options={"include_usage": True}, cache_salt="a")
        assert ([token for chunk in chunks for token in token_ids(chunk)], cached(last)) == (expected, {"pool": 96})


def test_a_stopping_router_refuses_new_work_and_lets_a_running_reply_end(mock):
    server = mock("s", Handler.pause_after_a_token)
    with Cluster() as cluster:
        router = cluster.start_router([server]).wait_ready()
        stream = complete(router, [3], stream=True)
        router.process.popen.terminate()
        eventually(lambda: "INFO stopping" in router.process.log_tail())
        health, refusal = httpx.get(f"{router.url}/health"), httpx.post(f"{router.url}/v1/completions", json={})
        assert (health.status_code, health.json()["status"]) == (503, "stopping")
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "shutting_down")
        server.may_go_on.set()
        assert list(stream)[-1].usage.prompt_tokens == 100
        assert (router.process.popen.wait(60), len(server.requests)) == (0, 1)


def test_a_router_that_is_stopped_ends_its_requests_and_releases_their_pages(mock):
    context, generation = mock("c"), mock("g", Handler.hang)
    with Cluster() as cluster:
        flags = ("--policy", "Least_Load", "--shutdown-timeout", "0.5")
        router = cluster.start_router([generation], *flags, context=[context]).wait_ready()
        with RouterClient(router.url) as client, client.open_request() as connection:
            eventually(lambda: generation.requests)
            assert router.process.stop() == 0
            read_until(connection, b"gave up waiting")
        assert context.released == [(context.ticket, None)]
        assert "Traceback" not in router.process.log_tail()


@pytest.mark.parametrize(
    "flags", ["", "--context-server a", "--generation-server a", "--server a --generation-server b"]
)
def test_one_shape_must_be_given_whole(flags, monkeypatch):
    monkeypatch.setattr("kvrelay.cli.main.configure_logging", lambda: None)
    result = CliRunner().invoke(app, ["router", *flags.split()])
    assert (result.exit_code, "give either --server" in result.output) == (2, True)


def test_it_will_not_route_to_itself():
    port = free_port()
    command = [sys.executable, "-m", "kvrelay", "router", f"--server=localhost:{port}", f"--port={port}"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, "is the router's own address" in result.stderr) == (1, True)


def test_another_address_or_port_is_not_its_own():
    with closing(Listener("127.0.0.1", 0)) as listener:
        port = int(listener.address.rpartition(":")[2])
        places = [("127.0.0.1", port), ("127.0.0.2", port), ("127.0.0.1", port - 1), ("::1", port)]
        assert [listener.is_at(*place) for place in places] == [True, False, False, False]


def test_it_imports_no_model_library():
    code = "import sys, kvrelay.router.run; print(*{'torch', 'transformers', 'kvrelay.frontend'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "\n"
