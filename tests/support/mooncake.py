"""The real Mooncake master, as its own command starts it."""

import json
import os
import socket
import subprocess
import sys

import psutil

from tests.support.engines import wait_until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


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
        wait_until(lambda: self.pool.exists() or self.process.poll() is not None)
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

    def kill(self):
        binary = self.binary
        self.process.kill()
        self.process.wait()
        wait_until(lambda: has_ended(binary))

    def stop(self):
        if self.process and self.process.poll() is None:
            self.binary.resume()
            self.process.terminate()
            self.process.wait(15)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True
