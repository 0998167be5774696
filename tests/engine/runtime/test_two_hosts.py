"""torchrun on two hosts that can reach each other only over a link."""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from kvrelay.bench.client import ServerClient
from tests.support.hosts import two_hosts
from tests.support.models import random_prompt, reference_tokens
from tests.support.servers import MODEL_NAME, complete, token_ids
from tests.support.waiting import eventually

NAMES = ("first", "second")


@pytest.fixture
def hosts():
    with ExitStack() as stack:
        try:
            subprocess.run(["unshare", "--uts", "--mount", "true"], check=True, capture_output=True)
            pair = stack.enter_context(two_hosts())
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"namespaces cannot be made here: {error}")
        yield pair


def as_on_debian(hosts, rank, folder):
    """The start of a command that runs with a host name and an /etc/hosts of its own."""
    lines = ["127.0.0.1 localhost", f"127.0.1.1 {NAMES[rank]}", f"{hosts[1 - rank].address} {NAMES[1 - rank]}", ""]
    (table := folder / f"hosts{rank}").write_text("\n".join(lines))
    script = 'hostname "$1" && mount --bind "$2" /etc/hosts && shift 2 && exec "$@"'
    return ["unshare", "--uts", "--mount", "--propagation=private", "sh", "-c", script, "sh", NAMES[rank], table]


@pytest.mark.parametrize("variables", [{}, {"GLOO_SOCKET_IFNAME": "eth0"}], ids=["default", "interface-named"])
def test_ranks_meet_though_each_hosts_own_name_is_loopback(variables, hosts, llama, tmp_path):
    inherited = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--master-addr={NAMES[0]}"]
    serve = ["-m", "kvrelay", "serve", llama, "--port=8000", "--tensor-parallel-size=2", "--device=cpu"]
    launchers, prompt = [], random_prompt(100)
    with ExitStack() as stack:
        log = stack.enter_context((tmp_path / "log").open("w"))
        for rank, host in enumerate(hosts):
            command = [*as_on_debian(hosts, rank, tmp_path), *torchrun, f"--node-rank={rank}", *serve]
            with host.inside():
                launcher = subprocess.Popen(
                    [*command, f"--served-model-name={MODEL_NAME}"], stderr=log, env=inherited | variables
                )
            launchers.append(launcher)
            stack.callback(launcher.wait, 60)
        for launcher in launchers:
            stack.callback(launcher.terminate)

        with hosts[0].inside():
            client = ServerClient("http://127.0.0.1:8000")
            eventually(lambda: any(each.poll() is not None for each in launchers) or client.is_healthy(), timeout_s=200)
            assert client.is_healthy(), (tmp_path / "log").read_text()
            assert token_ids(complete(client, prompt)) == reference_tokens(llama, prompt)
