"""Steps an eager vLLM engine in this process. Importing this module does most of the work of starting one."""

import gc
import os
import pickle
import sys
import traceback
from array import array
from contextlib import suppress
from itertools import count
from unittest.mock import MagicMock

import vllm.entrypoints.cli.serve
import vllm.model_executor.models.llama
import vllm.v1.engine.llm_engine
import vllm.v1.worker.cpu_worker
from vllm import LLM, SamplingParams
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.entrypoints.cli.main import main
from vllm.lora.request import LoRARequest
from vllm.model_executor.models import registry
from vllm.platforms.cpu import CpuPlatform

import kvrelay.vllm.connector  # noqa: F401
from kvrelay.core.hashing import BlockHashes
from tests.engines.vllm.engines import BLOCK, Answer, Refused
from tests.support.waiting import eventually

_DEFAULTS = {
    "dtype": "float32",
    "block_size": BLOCK,
    "max_model_len": 1024,
    "max_num_batched_tokens": 1024,
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": 16 << 20,
    "enforce_eager": True,
    "distributed_executor_backend": "uni",
    "skip_tokenizer_init": True,
    "disable_log_stats": False,
}

# vLLM's LLaVA imports this for Pixtral. It needs torchvision, of which no build goes with the CPU's torch.
sys.modules["transformers.models.pixtral.image_processing_pixtral"] = MagicMock()


class Driver:
    def __init__(self, model, settings):
        if settings.get("async_scheduling"):
            _keep_async_scheduling()
        self.llm = LLM(model, **_DEFAULTS | settings)
        self.engine = self.llm.llm_engine
        self.scheduler = self.engine.engine_core.engine_core.scheduler
        self._ids, self._answers = count(), {}

    def submit(self, prompt, max_tokens=6, adapter=None, **fields):
        """`adapter` has the arguments of a `LoRARequest`, and `fields` are further ones of vLLM's prompt."""
        name = str(next(self._ids))
        params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=0, detokenize=False)
        prompt = fields | ({"prompt_token_ids": prompt} if prompt else {})
        self.engine.add_request(name, prompt, params, lora_request=adapter and LoRARequest(*adapter))
        return name

    def step(self):
        for output in self.engine.step():
            if output.finished:
                [reply] = output.outputs
                logprobs = [each[token].logprob for token, each in zip(reply.token_ids, reply.logprobs, strict=True)]
                self._answers[output.request_id] = Answer(list(reply.token_ids), logprobs, output.num_cached_tokens)

    def step_until(self, condition):
        eventually(condition, 300, self.step)

    def finish(self, names):
        self.step_until(lambda: all(name in self._answers for name in names))
        return [self._answers.pop(name) for name in names]

    def drain(self):
        """Until all that was computed is stored. No block may then be held."""
        self.step_until(lambda: not self.scheduler.has_requests())
        blocks = self.scheduler.kv_cache_manager.block_pool
        assert blocks.get_num_free_blocks() == blocks.num_gpu_blocks - 1  # one is vLLM's null block

    def generate_all(self, prompts, **options):
        answers = self.finish([self.submit(prompt, **options) for prompt in prompts])
        self.drain()
        return answers

    def generate(self, prompt, **options):
        return self.generate_all([prompt], **options)[0]

    def forget(self):
        """Empties vLLM's own cache, so that any hit comes from the pool."""
        assert self.llm.reset_prefix_cache()

    def add_adapter(self, *arguments):
        assert self.engine.add_lora(LoRARequest(*arguments))

    @property
    def store(self):
        """The one rank's."""
        return get_kv_transfer_group()._worker.pool._connection.store

    def keys(self, prompt, rank=0):
        """Of the first layer group's pages."""
        hashes, keys = BlockHashes(BLOCK, None), self.scheduler.connector._scheduler.connection.keys
        hashes.extend(array("i", prompt), len(prompt))
        return keys.on_all_ranks((0, each) for each in hashes.whole)[rank :: keys.size]

    def metric(self, name):
        """As on `/metrics`, less `vllm:` and `_total`."""
        [value] = [each.value for each in self.llm.get_metrics() if each.name == f"vllm:{name}"]
        return value

    def pool_metric(self, name):
        return self.metric(f"kvrelay_pool_{name}")


gc.freeze()  # vLLM collects several times as it starts and ends, and each pass over what it has imported takes seconds


def serve(pipe, model, settings):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    _start_no_interpreters()
    try:
        driver = Driver(model, settings)
    except Exception:
        pipe.send(Refused(traceback.format_exc()))
        return
    with suppress(EOFError, ConnectionError):
        pipe.send(True)
        while True:
            pipe.send(_call(pickle.loads(pipe.recv_bytes()), driver))
    driver.engine.engine_core.shutdown()


def run_command(arguments):
    """As `vllm ARGUMENTS` does."""
    _start_no_interpreters()
    sys.argv = ["vllm", *arguments]
    main()


def _start_no_interpreters():
    """Each would take half a minute to import vLLM again."""
    registry._run_in_subprocess = lambda inspect: inspect()
    vllm.envs.VLLM_WORKER_MULTIPROC_METHOD = "fork"


def _keep_async_scheduling():
    """On a GPU, vLLM plans a step while the last one runs. On a CPU it turns that off, as it gains nothing there."""
    update = CpuPlatform.check_and_update_config

    def update_but_keep(config):
        update(config)
        config.scheduler_config.async_scheduling = True

    CpuPlatform.check_and_update_config = staticmethod(update_but_keep)


def _call(function, driver):
    try:
        return function(driver)
    except Exception:
        return Refused(traceback.format_exc())
