"""Whole servers of two ranks: how they start, stop and die."""

import os
import signal
import subprocess
import sys

import openai
import psutil
import pytest

from kvrelay.bench.client import ServerClient
from kvrelay.bench.cluster import Cluster, free_port
from kvrelay.errors import ConfigError
from kvrelay.system.sizes import MIB
from tests.support.models import random_prompt, reference_tokens, save_tiny_model
from tests.support.mooncake import has_ended
from tests.support.servers import MODEL_NAME, complete, engine_process, start_server, token_ids
from tests.support.waiting import eventually

PROMPT = random_prompt(100)


def ranks_of(server):
    engine = engine_process(server)
    [follower] = [child for child in engine.children() if "kvrelay.engine.runtime.rank_process" in child.cmdline()]
    return engine, follower


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("long"), max_position_embeddings=16384)


@pytest.mark.parametrize(("enable_attention_dp", "victim"), [(False, 1), (True, 1), (False, 0)])
def test_when_a_rank_dies_the_server_says_so_and_exits(enable_attention_dp, victim, model):
    with Cluster() as cluster:
        server = start_server(cluster, model, tensor_parallel_size=2, enable_attention_dp=enable_attention_dp)
        ranks = ranks_of(server.wait_ready())
        stream = complete(server, PROMPT, 16000, stream=True)
        assert token_ids(next(stream)) == reference_tokens(model, PROMPT, 1)

        ranks[victim].kill()
        with pytest.raises(openai.APIError, match="rank (1 )?has died" if victim else "ended by signal 9"):
            list(stream)
        assert server.process.popen.wait(60) == 1
        eventually(lambda: all(map(has_ended, ranks)))
        assert "Traceback" not in server.process.log_tail()


@pytest.mark.parametrize("enable_attention_dp", [False, True])
def test_a_signal_to_all_processes_stores_what_was_computed(enable_attention_dp, model, start_engine):
    with Cluster() as cluster:
        pool = cluster.start_pool("folder", 64 * MIB)
        settings = {"tensor_parallel_size": 2, "enable_attention_dp": enable_attention_dp, **pool}
        server, prompts = start_server(cluster, model, **settings).wait_ready(), [PROMPT, random_prompt(100, seed=1)]
        ranks = ranks_of(server)
        for prompt in prompts:
            complete(server, prompt, 1)
        for process in (server.process.popen, *ranks):
            process.send_signal(signal.SIGTERM)

        assert server.process.popen.wait(60) == 0, server.process.log_tail()
        assert all(map(has_ended, ranks)) and "ERROR" not in server.process.log_tail()
        hits = start_engine(model, cache={"tokens_per_block": 32}, **pool).generate_all(prompts)
        assert [(hit.tokens, hit.cached.pool) for hit in hits] == [
            (reference_tokens(model, each), 96) for each in prompts
        ]


def test_torchrun_can_start_the_ranks(model, tmp_path):
    client = ServerClient(f"http://127.0.0.1:{(port := free_port())}")
    launcher = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    flags = [f"--port={port}", "--tensor-parallel-size=2", f"--served-model-name={MODEL_NAME}", "--device=cpu"]
    with (tmp_path / "log").open("w") as log:
        command = [sys.executable, "-m", *launcher, "-m", "kvrelay", "serve", model, *flags]
        torchrun = subprocess.Popen(command, stderr=log, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    try:
        eventually(lambda: torchrun.poll() is not None or client.is_healthy(), timeout_s=200)
        assert torchrun.poll() is None, (tmp_path / "log").read_text()
        started = psutil.Process(torchrun.pid).children(recursive=True)
        assert token_ids(complete(client, PROMPT)) == reference_tokens(model, PROMPT)
    finally:
        torchrun.terminate()
        torchrun.wait(60)
    eventually(lambda: all(map(has_ended, started)))
    assert "a rank exits" not in (tmp_path / "log").read_text()


@pytest.mark.parametrize(("rank", "size", "words"), [(0, 4, "4 ranks were started"), (1, 2, "use `kvrelay serve`")])
def test_a_launch_that_could_only_hang_is_refused(rank, size, words, llama, start_engine, monkeypatch):
    monkeypatch.setenv("RANK", str(rank))
    monkeypatch.setenv("WORLD_SIZE", str(size))
    with pytest.raises(ConfigError, match=words):
        start_engine(llama, tensor_parallel_size=2)
