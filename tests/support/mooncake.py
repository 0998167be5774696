"""The real Mooncake master, as its own command starts it, and processes that lend it memory."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import psutil

from kvrelay.bench.cluster import free_port
from tests.support.waiting import eventually

_OWNER = Path(__file__).parents[1] / "pool" / "mooncake" / "owner_process.py"


class Master:
    def __init__(self, folder, *flags, launcher=()):
        self.pool = folder / "pool.json"
        ports = ["--rpc-port", free_port(), "--metrics-port", free_port()]
        command = [
            *launcher,
            sys.executable,
            "-m",
            "kvrelay",
            "mooncake-master",
            "--pool-file",
            self.pool,
            *ports,
            *flags,
        ]
        self._command = [os.fspath(word) if isinstance(word, os.PathLike) else str(word) for word in command]
        self.process = None

    def start(self):
        self.pool.unlink(missing_ok=True)
        self.process = subprocess.Popen(self._command)
        eventually(lambda: self.pool.exists() or self.process.poll() is not None)
        assert self.process.poll() is None
        return self

    @property
    def manifest(self):
        return json.loads(self.pool.read_text())

    @property
    def binary(self):
        """Mooncake's own process, which the command supervises."""
        (child,) = psutil.Process(self.process.pid).children()
        return child

    def metric(self, name):
        lines = self._get("metrics").text.splitlines()
        return next(float(line.split()[1]) for line in lines if line.startswith(f"{name} "))

    def used_bytes(self):
        """By the name of each segment that is mounted."""
        segments = self._get("get_segments_detail").json().get("segments", ())
        return {segment["segment_name"]: segment["allocator_used_bytes"] for segment in segments}

    def freeze(self):
        freeze(self.binary)

    def thaw(self):
        self.binary.resume()

    def _get(self, path):
        return httpx.get(f"http://127.0.0.1:{self.manifest['metrics_port']}/{path}", trust_env=False, timeout=60)

    def kill(self):
        binary = self.binary
        self.process.kill()
        self.process.wait()
        eventually(lambda: has_ended(binary))

    def stop(self):
        if self.process and self.process.poll() is None:
            self.binary.resume()
            self.process.terminate()
            self.process.wait(60)


class Owner:
    """Lends memory as a server does, but starts in a fraction of the time."""

    def __init__(self, pool, size="4MiB"):
        self.process = subprocess.Popen([sys.executable, _OWNER, pool, size], stdout=subprocess.PIPE, text=True)
        self.segment_name = self.endpoint = self.memory_name = None

    def wait_ready(self):
        with self.process.stdout as output:
            self.segment_name, self.endpoint, self.memory_name = output.readline().split()
        return self

    def stop(self):
        self.process.terminate()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def freeze(self):
        freeze(psutil.Process(self.process.pid))

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)


def freeze(process):
    process.suspend()
    eventually(lambda: process.status() == psutil.STATUS_STOPPED)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True
