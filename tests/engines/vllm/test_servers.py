"""Whole vLLM servers, asked over HTTP."""

import subprocess
import sys

import httpx
import pytest

from kvrelay.bench.client import ServerClient
from kvrelay.bench.cluster import Cluster, free_port, vllm_flags
from tests.engines.vllm.engines import Answer, fork_command, whole_blocks
from tests.support.models import SMOL, random_prompt
from tests.support.servers import start_server
from tests.support.settings import WAITING
from tests.support.waiting import eventually

FLAGS = [
    *("--dtype=float32", "--block-size=32", "--max-model-len=1024", "--max-num-batched-tokens=1024"),
    *("--kv-cache-memory-bytes=67108864", "--enforce-eager", "--served-model-name=test-model"),
]
THERE, BACK = random_prompt(200), random_prompt(200, seed=1)


class VllmServer:
    def __init__(self, model, pool=None):
        port, flags = free_port(), vllm_flags(WAITING | pool) if pool else ["--host=127.0.0.1"]
        tokenizer = [] if model == SMOL else [f"--tokenizer={SMOL}"]
        self.process = fork_command("serve", model, *FLAGS, *flags, *tokenizer, f"--port={port}")
        self.client = ServerClient(f"http://127.0.0.1:{port}")

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.terminate()
        self.process.join(60)
        self.process.kill()

    def wait_ready(self):
        eventually(lambda: self.client.is_healthy() or not self.process.is_alive(), 600)
        return self


def ask(server, prompt):
    client = server.wait_ready().client
    fields = {"max_tokens": 6, "temperature": 0, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}
    body = {"model": "test-model", "prompt": prompt, **fields}
    reply = (
        httpx.post(f"{client.url}/v1/completions", json=body, timeout=300, trust_env=False).raise_for_status().json()
    )
    client.wait_for_saves()
    [choice], details = reply["choices"], reply["usage"].get("prompt_tokens_details") or {}
    return Answer(choice["token_ids"], choice["logprobs"]["token_logprobs"], details.get("cached_tokens", 0))


def assert_same(answer, reference, cached):
    assert (answer.tokens, answer.cached) == (reference.tokens, cached)
    assert answer.logprobs == pytest.approx(reference.logprobs, abs=1e-3)


@pytest.fixture(scope="module", params=["smol", "gemma2"])
def served(request, model):
    """A model, and vLLM's answers with no pool."""
    path = SMOL if request.param == "smol" else model(request.param)
    with VllmServer(path) as server:
        return path, ask(server, THERE), ask(server, BACK)


def test_from_vllm_to_vllm_to_kvrelay_and_back(served, pool):
    path, there, back = served
    with Cluster() as cluster, VllmServer(path, pool) as a, VllmServer(path, pool) as b:
        ours = start_server(cluster, path, kv_cache_config={"max_tokens": 1024}, **pool)
        assert_same(ask(a, THERE), there, cached=0)
        assert_same(ask(b, THERE), there, cached=whole_blocks(THERE))
        assert b.client.metrics()["pool_hits_total"] == 1
        assert_same(ask(ours, THERE), there, cached=whole_blocks(THERE))
        assert_same(ask(ours, BACK), back, cached=0)
        assert_same(ask(b, BACK), back, cached=whole_blocks(BACK))


def test_the_demo():
    done = subprocess.run([sys.executable, "-m", "kvrelay", "demo", "--engine=vllm"], capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    assert "B (from the pool)" in done.stdout
