"""The example job, on this host. Three small scripts stand in for Slurm's commands; all else is real."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from kvrelay.bench.cluster import free_port

pytestmark = pytest.mark.mooncake

JOB = Path(__file__).parents[2] / "examples/slurm-pool.sh"
COMMANDS = {
    "scontrol": "echo 127.0.0.1; echo 127.0.0.1",
    "srun": 'echo $$ >> "$STEPS"; while [[ $1 == --* ]]; do shift; done; exec "$@"',
    "scancel": 'kill -TERM $(cat "$STEPS")',
    "kvrelay": f'exec "{sys.executable}" -m kvrelay "$@"',
}


def free_ports(count):
    """In a row, since the job numbers its servers' ports."""
    while True:
        first = free_port()
        with suppress(OSError, OverflowError), ExitStack() as probes:
            for port in range(first, first + count):
                probes.enter_context(socket.create_server(("127.0.0.1", port)))
            return range(first, first + count)


def processes_that_name(folder):
    everyone = psutil.process_iter(["cmdline"])
    return [each for each in everyone if any(str(folder) in word for word in each.info["cmdline"] or ())]


@pytest.fixture
def run_dir(tmp_path):
    return tmp_path / "a job's folder"


@pytest.fixture
def run_job(tmp_path, run_dir, llama):
    def run_job(*arguments, kvrelay=COMMANDS["kvrelay"], **variables):
        for name, body in (COMMANDS | {"kvrelay": kvrelay}).items():
            (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
            (tmp_path / name).chmod(0o755)
        given = {
            "PATH": f"{tmp_path}:{os.environ['PATH']}",
            "STEPS": tmp_path / "steps",
            "SLURM_JOB_ID": 7,
            "SLURM_JOB_NODELIST": "node[0-1]",
            "MODEL": llama,
            "RUN_DIR": run_dir,
            "SEGMENT_SIZE": "32MiB",
            "SERVE_OPTIONS": "--device cpu --max-seq-len 1024",
            **dict(zip(("MASTER_PORT", "METRICS_PORT", "FIRST_PORT"), free_ports(4), strict=False)),
            **variables,
        }
        environment = os.environ | {name: str(value) for name, value in given.items()}
        result = subprocess.run([JOB, *arguments], env=environment, capture_output=True, text=True, timeout=200)
        assert processes_that_name(run_dir) == []
        return result

    return run_job


def test_the_job_measures_hits_between_servers_and_reports_the_pool(run_job, run_dir):
    result = run_job("--conversations=2", "--first-tokens=256", "--turns=1", "--input-tokens=32", "--output-tokens=32")
    assert result.returncode == 0, result.stderr
    [run] = json.loads((run_dir / "bench.json").read_text())["runs"]
    assert run["hits"]["rate_by_source"]["pool"] > 0  # each follow-up goes to the other server
    assert "Peak capacity: 64MiB (members: 3" in (run_dir / "pool-report.txt").read_text()
    assert all("INFO stopping" in (run_dir / f"server-{index}.log").read_text() for index in (0, 1))


def test_a_server_that_cannot_start_ends_the_job_with_its_log(run_job):
    result = run_job(MODEL="./no-such-model")
    assert result.returncode == 1
    assert "model folder './no-such-model' does not exist\nerror: server-0 exited" in result.stderr


def test_the_wait_for_readiness_has_an_end(run_job):
    result = run_job(kvrelay='exec tail -f "$RUN_DIR/settings.yaml"', READY_TIMEOUT_S=1)
    assert result.returncode == 1
    assert "error: master was not ready within 1 s" in result.stderr
