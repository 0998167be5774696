"""One `kvrelay` command as a child process, with its output in a file."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from kvrelay.errors import KvRelayError

START_TIMEOUT_S = 1800
STOP_TIMEOUT_S = 30
LOG_TAIL_BYTES = 8000


class Process:
    def __init__(self, name: str, arguments: Sequence[object], log_file: Path, variables: Mapping[str, str]) -> None:
        """`variables` are added to this process's environment."""
        self.name = name
        self.log_file = log_file
        # An inherited Mooncake config would win over the pool that the arguments name.
        environment = {key: value for key, value in os.environ.items() if key != "MOONCAKE_CONFIG_PATH"}
        with log_file.open("wb") as log:
            self.popen = subprocess.Popen(
                [sys.executable, "-m", "kvrelay", *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                env={**environment, **variables},
                start_new_session=True,  # so that Ctrl-C does not end a master before its servers
            )

    def wait_until(self, is_ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + START_TIMEOUT_S
        while not is_ready():
            if self.popen.poll() is not None:
                raise KvRelayError(f"{self.name} exited with code {self.popen.returncode}")
            if time.monotonic() > deadline:
                raise KvRelayError(f"{self.name} was not ready within {START_TIMEOUT_S} s")
            time.sleep(0.1)

    def stop(self) -> int:
        """Ask it to stop, kill it if it overstays, and return its exit code."""
        self.popen.terminate()
        try:
            return self.popen.wait(STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            os.killpg(self.popen.pid, signal.SIGKILL)
            return self.popen.wait(STOP_TIMEOUT_S)

    def log_tail(self) -> str:
        with self.log_file.open("rb") as log:
            log.seek(max(0, self.log_file.stat().st_size - LOG_TAIL_BYTES))
            return log.read(LOG_TAIL_BYTES).decode(errors="replace").strip()
