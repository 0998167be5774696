"""Real vLLM servers on the CPU, with our connector, with vLLM's own for Mooncake, or with none."""

import json
import multiprocessing
import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass, field

import httpx
import psutil

from kvrelay.bench.client import ServerClient
from kvrelay.bench.cluster import LOG_TAIL_BYTES, free_port
from tests.engines.vllm.engines import ENVIRONMENT

BLOCK = 32
_FLAGS = (
    *("--host=127.0.0.1", "--served-model-name=model", "--enable-prompt-tokens-details"),
    *("--dtype=float32", "--enforce-eager", f"--block-size={BLOCK}", f"--kv-cache-memory-bytes={128 << 20}"),
    *("--max-model-len=2560", "--max-num-batched-tokens=2048", "--max-num-seqs=8"),
)
_START_SECONDS = 900

# Importing vLLM is most of a start. `engines` has had it done once, in the process that each server is forked from.
_processes = multiprocessing.get_context("forkserver")


@dataclass
class Reply:
    seconds: float
    error: str | None = None
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    cached: int = 0


class VllmServer:
    def __init__(self, model, log_folder, connector=None, variables=None):
        os.environ.update(ENVIRONMENT, VLLM_SERVER_DEV_MODE="1")  # the last is for /reset_prefix_cache
        port = free_port()
        transfer = [f"--kv-transfer-config={json.dumps(connector)}"] if connector else []
        arguments = ["serve", str(model), *_FLAGS, *transfer, f"--port={port}"]
        self._log = log_folder / f"{port}.log"
        self._process = _processes.Process(target=_serve, args=(arguments, variables or {}, self._log))
        self._process.start()
        self.client = ServerClient(f"http://127.0.0.1:{port}")
        self._http = httpx.Client(base_url=self.client.url, trust_env=False)

    def wait_ready(self):
        deadline = time.monotonic() + _START_SECONDS
        while not self.client.is_healthy():
            if not self._process.is_alive() or time.monotonic() > deadline:
                raise RuntimeError(f"vLLM did not start:\n{self._log.read_text(errors='replace')[-LOG_TAIL_BYTES:]}")
            time.sleep(0.5)

    def ask(self, prompt, max_tokens=1, patience=300, **fields):
        """`prompt` is token ids, or a list of such prompts."""
        body = {"model": "model", "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        began = time.perf_counter()
        try:
            response = self._http.post(
                "/v1/completions", json=body | fields | {"return_token_ids": True}, timeout=patience
            )
        except httpx.TimeoutException:
            return Reply(patience, f"no answer in {patience:g} s")
        except httpx.TransportError:
            return Reply(time.perf_counter() - began, "the server is gone")
        seconds = time.perf_counter() - began
        if response.is_error:
            return Reply(seconds, f"HTTP {response.status_code}")
        answer = response.json()
        choice, details = answer["choices"][0], answer["usage"].get("prompt_tokens_details") or {}
        logprobs = (choice["logprobs"] or {}).get("token_logprobs")
        return Reply(seconds, None, choice["token_ids"], logprobs, details.get("cached_tokens") or 0)

    def forget(self):
        """Empties its own cache, and not the pool."""
        self._http.post("/reset_prefix_cache", timeout=60).raise_for_status()

    def cpu_seconds(self):
        parent = psutil.Process(self._process.pid)
        return sum(sum(each.cpu_times()[:2]) for each in (parent, *parent.children(recursive=True)))

    def send(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def kill(self):
        if self._process.exitcode is None:
            self.send(signal.SIGKILL)
        self._process.kill()  # it may not have made its group yet
        self._process.join()


def _serve(arguments, variables, log):
    from tests.engines.vllm.driver import run_command

    os.setsid()
    os.environ.update(variables)
    with log.open("wb") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    run_command(arguments)
