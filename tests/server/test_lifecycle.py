"""Starting, stopping and dying."""

import signal
import time

import httpx
import openai
import pytest

from kvrelay.bench.cluster import Cluster
from tests.support.models import random_prompt, reference_tokens
from tests.support.servers import (
    MODEL_NAME,
    cached,
    complete,
    engine_process,
    paused,
    sdk,
    start_server,
    token_ids,
)
from tests.support.waiting import eventually

ENDLESS = {"prompt": [3, 4, 5], "max_tokens": 130_000, "stream": True, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def doomed(model, settings):
    """Servers that one test each may end. They load together."""
    with Cluster() as cluster:
        yield {
            signal.SIGTERM: start_server(cluster, model, **settings),
            signal.SIGINT: start_server(cluster, model, shutdown_timeout=1, **settings),
            signal.SIGHUP: start_server(cluster, model, **settings),
            "guarded": start_server(cluster, model, "--api-key", "secret", **settings),
        }


def assert_exits(server, engine, code):
    assert server.process.popen.wait(60) == code, server.process.log_tail()
    assert not engine.is_running()
    assert "Traceback" not in server.process.log_tail()


def test_sigterm_stores_what_was_computed(doomed, tiny, model):
    server, prompt = doomed[signal.SIGTERM].wait_ready(), random_prompt(2049, seed=400)
    engine = engine_process(server)
    complete(server, prompt, 1)
    server.process.popen.send_signal(signal.SIGTERM)
    assert_exits(server, engine, 0)

    reply = complete(tiny, prompt)
    assert (token_ids(reply), cached(reply)) == (reference_tokens(model, prompt), {"pool": 2048})


@pytest.mark.parametrize("signals_engine", [False, True], ids=["the server", "all its processes"])
def test_sigterm_lets_a_running_reply_end(model, signals_engine):
    with Cluster(environment={"OMP_NUM_THREADS": "1"}) as cluster:
        server = start_server(cluster, model).wait_ready()
        engine, stream = engine_process(server), complete(server, [3, 4, 5], 1000, stream=True)
        with paused(engine):
            server.process.popen.send_signal(signal.SIGTERM)
            engine.terminate() if signals_engine else time.sleep(6)  # a reply may need more than a few seconds
        tokens = [token for chunk in stream for token in token_ids(chunk)]
        assert (len(tokens), tokens[:8]) == (1000, reference_tokens(model, [3, 4, 5]))
        assert_exits(server, engine, 0)


def test_a_stopping_server_says_so(model):
    with Cluster() as cluster:
        server = start_server(cluster, model).wait_ready()
        engine = engine_process(server)
        with sdk(server).completions.create(model=MODEL_NAME, **ENDLESS | {"max_tokens": 16_000}), paused(engine):
            server.process.popen.send_signal(signal.SIGTERM)
            eventually(lambda: "INFO stopping" in server.process.log_tail())
            health = httpx.get(f"{server.url}/health")
            assert (health.status_code, health.json()) == (503, {"status": "stopping", "pool": "none"})
            with pytest.raises(openai.InternalServerError) as caught:
                complete(server, [3] * 1_000_000)
            assert (caught.value.status_code, caught.value.code) == (503, "shutting_down")
            assert server.client.metrics()["requests_running"] == 1
        assert_exits(server, engine, 0)


def test_a_stream_that_outlasts_the_limit_is_ended_and_its_prompt_stored(doomed, tiny):
    server, prompt = doomed[signal.SIGINT].wait_ready(), random_prompt(257, seed=401)
    engine = engine_process(server)
    stream = complete(server, prompt, 130_000, stream=True)
    server.process.popen.send_signal(signal.SIGINT)
    with pytest.raises(openai.APIError, match="shutting down"):
        list(stream)
    assert_exits(server, engine, 0)
    assert cached(complete(tiny, prompt)) == {"pool": 256}


@pytest.mark.skipif(signal.getsignal(signal.SIGHUP) == signal.SIG_IGN, reason="the server would inherit nohup")
def test_a_hang_up_and_then_ctrl_c_is_a_clean_stop(doomed):
    server = doomed[signal.SIGHUP].wait_ready()
    engine = engine_process(server)
    stream = sdk(server).completions.create(model=MODEL_NAME, **ENDLESS)
    server.process.popen.send_signal(signal.SIGHUP)
    eventually(lambda: "INFO stopping" in server.process.log_tail())
    server.process.popen.send_signal(signal.SIGINT)
    with pytest.raises(openai.APIError, match="shutting down"):
        list(stream)
    assert_exits(server, engine, 0)


def test_the_api_key_guards_all_but_health_and_metrics(doomed):
    server = doomed["guarded"].wait_ready()
    routes = [("GET", "/version"), ("GET", "/v1/models"), ("POST", "/v1/completions"), ("POST", "/reset_prefix_cache")]
    assert {httpx.request(method, server.url + path).status_code for method, path in routes} == {401}
    with pytest.raises(openai.AuthenticationError):
        sdk(server, "wrong").models.list()
    assert sdk(server, "secret").models.list().data[0].id == MODEL_NAME
    assert httpx.get(f"{server.url}/health").json()["status"] == "ok"
    assert server.client.metrics()["pages_capacity"] > 0


def test_the_engines_death_fails_requests_and_health_and_the_process(doomed):
    server = doomed["guarded"].wait_ready()
    engine = engine_process(server)
    stream = sdk(server, "secret").completions.create(model=MODEL_NAME, **ENDLESS)
    with httpx.Client() as http:
        engine.kill()
        with pytest.raises(openai.APIError, match="signal 9"):
            list(stream)
        assert http.get(f"{server.url}/health").status_code == 503
    assert_exits(server, engine, 1)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_during_start_up_is_a_clean_stop(model, number):
    with Cluster() as cluster:
        server = start_server(cluster, model)
        engine = engine_process(server)
        server.process.popen.send_signal(number)
        assert_exits(server, engine, 0)
