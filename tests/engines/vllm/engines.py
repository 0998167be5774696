"""Real vLLM engines, each in a process of its own that is forked once vLLM has been imported."""

import multiprocessing
from dataclasses import dataclass

import pytest
import torch

from tests.support.models import reference_model
from tests.support.pages import stored_pages
from tests.support.settings import WAITING

BLOCK = 32
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TORCH_COMPILE_DISABLE": "1",
}
_ANSWER_SECONDS = 600

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["tests.engines.vllm.driver"])


@dataclass
class Answer:
    tokens: list
    logprobs: list
    cached: int


class Refused(Exception):
    """What the engine's process raised."""


class Vllm:
    """Has the methods of `Driver`. It starts in the background, and the first call waits for that."""

    def __init__(self, model, pool=None, *, patient=True, kv_role="kv_both", **settings):
        if pool:
            options = (WAITING if patient else {}) | pool
            connector = {"kv_connector": "KvRelayConnector", "kv_role": kv_role, "kv_connector_extra_config": options}
            settings["kv_transfer_config"] = connector
        self._pipe, theirs = _processes.Pipe()
        self.process = _processes.Process(target=_serve, args=(theirs, str(model), settings))
        self.process.start()
        theirs.close()
        self._is_ready = False

    def wait_ready(self):
        if not self._is_ready:
            self._is_ready = self._receive()
        return self

    def run(self, function):
        """Calls `function(driver)` in the engine's process."""
        import cloudpickle  # it comes with vLLM

        self.wait_ready()._pipe.send_bytes(cloudpickle.dumps(function))
        return self._receive()

    def __getattr__(self, name):
        return lambda *arguments, **named: self.run(lambda driver: getattr(driver, name)(*arguments, **named))

    def close(self):
        self._pipe.close()
        self.process.join(60)
        self.process.kill()

    def _receive(self):
        assert self._pipe.poll(_ANSWER_SECONDS), "the engine does not answer"
        if isinstance(result := self._pipe.recv(), Refused):
            raise result
        return result


def _serve(pipe, model, settings):
    from tests.engines.vllm.driver import serve

    serve(pipe, model, settings)


def fork_command(*arguments):
    """Starts `vllm ARGUMENTS`."""
    process = _processes.Process(target=_run_command, args=(list(map(str, arguments)),))
    process.start()
    return process


def _run_command(arguments):
    from tests.engines.vllm.driver import run_command

    run_command(arguments)


def damage(folder, key):
    page = stored_pages(folder["pool"].removeprefix("dir://"))[key]
    data = bytearray(page.read_bytes())
    data[100] ^= 1
    page.write_bytes(data)


def whole_blocks(prompt):
    return (len(prompt) - 1) // BLOCK * BLOCK


def assert_right(answer, model, prompt, cached=None, tolerance=2e-3):
    """Each token must be transformers' own choice, with its logprob. `model` is a folder, or a loaded model."""
    module = model if isinstance(model, torch.nn.Module) else reference_model(model)
    with torch.no_grad():
        logits = module(torch.tensor([prompt + answer.tokens[:-1]])).logits[0, len(prompt) - 1 :]
    best = logits.log_softmax(-1).max(-1)
    assert answer.tokens == best.indices.tolist()
    assert answer.logprobs == pytest.approx(best.values.tolist(), abs=tolerance)
    assert cached is None or answer.cached == cached
