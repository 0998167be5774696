"""A pool and servers on this host, as real processes that are always cleaned up."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from kvrelay.bench.client import ServerClient
from kvrelay.config.load import load_settings
from kvrelay.config.settings import Settings
from kvrelay.errors import KvRelayError
from kvrelay.system.memory import available_memory
from kvrelay.system.signals import signals_deferred

START_TIMEOUT_S = 1800
STOP_TIMEOUT_S = 30
LOG_TAIL_BYTES = 8000
_SHARED_MEMORY = Path("/dev/shm")


class Process:
    """One Python module as a child process, with its output in a file."""

    def __init__(self, name: str, arguments: Sequence[object], log_file: Path, variables: Mapping[str, str]) -> None:
        """`arguments` begin with the module's name. `variables` are added to this process's environment."""
        self.name = name
        self.log_file = log_file
        # An inherited Mooncake config would win over the pool that the arguments name.
        environment = {key: value for key, value in os.environ.items() if key != "MOONCAKE_CONFIG_PATH"}
        with log_file.open("wb") as log:
            self.popen = subprocess.Popen(
                [sys.executable, "-m", *map(str, arguments)],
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


@dataclass(frozen=True, slots=True)
class Server:
    process: Process
    client: ServerClient

    @property
    def url(self) -> str:
        return self.client.url

    def wait_ready(self) -> Self:
        self.process.wait_until(self.client.is_healthy)
        return self


class Cluster:
    """A context manager. An exception that passes through it gains the processes' logs as notes."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self.environment = dict(environment or {})
        """Variables for the processes that are started from now on, beside those that they inherit."""
        self.pool: str | None = None
        """The last that was started, as `--pool` names it."""
        self._cleanup = ExitStack()  # undoes in reverse, so servers stop before their pool
        self._processes: list[Process] = []
        self._run_dir = self._temporary_folder(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            for process in self._processes:
                error.add_note(f"\n--- log of {process.name} ---\n{process.log_tail()}")
        with signals_deferred():
            self._cleanup.close()

    def start_pool(self, store: str, size_bytes: int) -> dict[str, Any]:
        """Start a `folder` or `mooncake` pool, and return the settings with which a server joins it.

        A folder holds `size_bytes` in all. For Mooncake, each server that joins lends that much.
        """
        if store == "mooncake":
            self.pool = f"file://{self._start_master()}"
            return {"pool": self.pool, "segment_size": size_bytes}
        fits_in_memory = os.access(_SHARED_MEMORY, os.W_OK) and size_bytes < min(
            shutil.disk_usage(_SHARED_MEMORY).free, available_memory()
        )
        self.pool = f"dir://{self._temporary_folder(_SHARED_MEMORY if fits_in_memory else None)}"
        return {"pool": self.pool, "kv_connector_config": {"folder_store": {"max_size": size_bytes}}}

    def start_server(self, name: str, model: str | os.PathLike[str], *flags: str, **settings: Any) -> Server:
        """Returns before the server is ready, so that several can load at once. `settings` are as for `LLM`."""
        return self.serve(name, load_settings(model, **settings), *flags)

    def serve(self, name: str, settings: Settings, *flags: str) -> Server:
        """Like `start_server`, for settings that are already built."""
        config = self._run_dir / f"{len(self._processes)}.json"
        config.write_text(settings.model_dump_json(exclude_unset=True), encoding="utf-8")
        return self._listen(name, "serve", settings.model, "--config", config, *flags)

    def start_router(self, servers: Sequence[Server], *flags: str, context: Sequence[Server] = ()) -> Server:
        """With `context` servers, `servers` are the generation servers. It is ready once one of `servers` is."""
        option = "--generation-server" if context else "--server"
        urls = [*(f"{option}={each.url}" for each in servers), *(f"--context-server={each.url}" for each in context)]
        return self._listen("the router", "router", *urls, *flags)

    def start_vllm(self, name: str, model: str | os.PathLike[str], pool: Mapping[str, Any], *flags: object) -> Server:
        """`vllm serve` with our connector. `pool` is what `start_pool` gave."""
        if find_spec("vllm") is None:
            raise KvRelayError("vLLM is not installed in this environment; install kvrelay into one that has it")
        return self._listen(name, "serve", model, *vllm_flags(pool), *flags, module="vllm.entrypoints.cli.main")

    def _listen(self, name: str, *arguments: object, module: str = "kvrelay") -> Server:
        port = free_port()
        process = self._start(name, *arguments, "--port", port, module=module)
        return Server(process, ServerClient(f"http://127.0.0.1:{port}"))

    def _start_master(self) -> Path:
        manifest = self._run_dir / f"{len(self._processes)}-pool.json"
        ports = ("--rpc-port", free_port(), "--metrics-port", free_port())
        self._start("the Mooncake master", "mooncake-master", "--pool-file", manifest, *ports).wait_until(
            manifest.exists
        )
        return manifest

    def _start(self, name: str, *arguments: object, module: str = "kvrelay") -> Process:
        with signals_deferred():
            log_file = self._run_dir / f"{len(self._processes)}.log"
            process = Process(name, (module, *arguments), log_file, self.environment)
            self._cleanup.callback(process.stop)
        self._processes.append(process)
        return process

    def _temporary_folder(self, parent: Path | None) -> Path:
        folder = tempfile.TemporaryDirectory(prefix="kvrelay-", dir=parent, ignore_cleanup_errors=True)
        return Path(self._cleanup.enter_context(folder))


def vllm_flags(pool: Mapping[str, Any]) -> list[str]:
    """For a vLLM server that only this host can reach, and that counts cached tokens. `pool` is as for `LLM`."""
    options = dict(pool)
    for section in options.pop("kv_connector_config", {}).values():
        options |= section
    connector = {"kv_connector": "KvRelayConnector", "kv_role": "kv_both", "kv_connector_extra_config": options}
    return ["--host", "127.0.0.1", "--enable-prompt-tokens-details", "--kv-transfer-config", json.dumps(connector)]


def free_port() -> int:
    """Its process may take seconds to bind it, so a closed connection is left lingering there.

    For a minute the kernel then gives the port to nobody else, while a server can still ask for it by number.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()
        return int(listener.getsockname()[1])
