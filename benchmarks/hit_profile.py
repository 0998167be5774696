"""Show where the time of a long pool hit goes, before and after its pages are copied.

One engine, in its own loop, stores a prompt in a real pool. Then it forgets the prompt and reads it back in place,
again and again. All stages but the copy and the last step depend on the number of pages, and not on their size.
"""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe
from pathlib import Path
from random import Random

import numpy as np

from kvrelay.core.messages import ResetCache, Stop, Submit, decode_event, encode
from kvrelay.core.request import CachedTokens, Request
from kvrelay.core.sampling import SamplingParams
from kvrelay.engine.runtime import engine_process
from kvrelay.engine.runtime.engine_process import WakeupSocket
from kvrelay.system.process import tune_interpreter
from tests.support.engines import LocalEngine, whole_blocks
from tests.support.mooncake import Master

BLOCK = 32
STAGES = (
    "passing the request",
    "checking and hashing",
    "looking up",
    "taking pages",
    "starting the first copy",
    "copying",
    "taking the report",
    "the last block's step",
    "settling and answering",
)
_DEVICE_STAGES = ("copying", "the last block's step")
_ANSWER_SECONDS = 600


def now():
    """By the clock, and by the processor time of all our threads, which a busy machine disturbs less."""
    return time.perf_counter(), time.process_time()


class Calls(list):
    """(began, ended) for each call of a method, or each whose result is wanted."""

    def __init__(self, owner, name, is_wanted=lambda result: True):
        method = getattr(owner, name)

        def timed(*arguments):
            began, result = now(), method(*arguments)
            if is_wanted(result):
                self.append((began, now()))
            return result

        setattr(owner, name, timed)


class Rig:
    def __init__(self, local, wakeup, stack):
        engine, worker = local.engine, local.worker
        self._watched = (
            Calls(engine, "submit"),
            Calls(engine._connector.scheduler, "reserve_prefix", lambda offer: offer is not None),
            Calls(worker, "start_load_kv"),
            Calls(worker._loader._context.mover, "load"),
            Calls(engine._executor, "launch"),
            Calls(engine._scheduler, "settle"),
        )
        self._connection, theirs = Pipe()
        tune_interpreter()
        self._loop = stack.enter_context(ThreadPoolExecutor()).submit(
            engine_process.EngineLoop(engine, theirs, wakeup).run
        )
        stack.callback(self._send, Stop())  # the loop then shuts the engine down

    def hit(self, request):
        """The moments between the stages."""
        self._send(ResetCache())
        time.sleep(0.1)  # for the last request's pages to be renewed
        for calls in self._watched:
            calls.clear()
        sent = now()
        self._send(Submit.of(request))
        token, answered = self._token(), now()
        assert token.cached == CachedTokens(pool=whole_blocks(request.prompt, BLOCK)), token.cached
        [submit], [offer], [load, *_], copies, [launch], [settle] = self._watched
        return sent, *submit, offer[1], load[0], min(copies)[0], copies[-1][1], launch[0], settle[0], answered

    def _send(self, command):
        self._connection.send_bytes(encode(command))

    def _token(self):
        deadline = time.monotonic() + _ANSWER_SECONDS
        while not self._loop.done() and time.monotonic() < deadline:
            if self._connection.poll(1) and (tokens := decode_event(self._connection.recv_bytes()).tokens):
                return tokens[0]
        raise RuntimeError("the engine gave no token") from self._loop.exception(timeout=0)


def start_pool(options, stack):
    alike = {"wait_for_pool": False, "layerwise_load": False}  # so that the stages follow one another
    if options.store == "folder":
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
        return {"folder_store": {"path": folder, "max_size": options.segment_size, **alike}}
    master = Master(Path(stack.enter_context(tempfile.TemporaryDirectory())))
    stack.callback(master.stop)
    return {"mooncake_store": {"pool": str(master.start().pool), "segment_size": options.segment_size, **alike}}


def measure(options, stack):
    """Milliseconds, as [stage, hit, clock or processor]."""
    wakeup = WakeupSocket()
    local = LocalEngine(
        options.model,
        {"tokens_per_block": BLOCK, "max_tokens": 2 * options.tokens},
        device=options.device,
        wake=wakeup.wake,
        load_format="dummy",
        kv_connector_config=start_pool(options, stack),
    )
    prompt = Random(0).choices(range(local.ready.vocab_size), k=options.tokens)
    answer = local.submit(prompt, max_tokens=1)
    local.run_until(lambda: answer.is_done and local.engine.is_idle, _ANSWER_SECONDS)
    time.sleep(options.pause)
    rig, params = Rig(local, wakeup, stack), SamplingParams(max_tokens=1, temperature=0)
    hits = [rig.hit(Request(number, prompt, params)) for number in range(1, options.repeats + 2)]
    return 1000 * np.diff(hits[1:], axis=1).swapaxes(0, 1)


def add_options(parser):
    parser.add_argument("--model", default="examples/tiny-llama-shape")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--store", choices=("folder", "mooncake"), default="mooncake")
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--repeats", type=int, default=50)
    parser.add_argument("--pause", type=float, default=5, help="Seconds for a folder's new files to be pinned.")
    parser.add_argument("--segment-size", help="by default 8GiB on a GPU, and 256MiB on the CPU")


def main(options, stack):
    options.segment_size = options.segment_size or ("256MiB" if options.device == "cpu" else "8GiB")
    rows = dict(zip(STAGES, measure(options, stack), strict=True))
    rows["all but copying and the step"] = sum(rows[stage] for stage in STAGES if stage not in _DEVICE_STAGES)
    rows["all"] = sum(rows[stage] for stage in STAGES)
    print(f"{f'ms, of {options.repeats} hits':30} {'least':>9} {'median':>9} {'CPU least':>9} {'median':>9}")
    for name, ms in rows.items():
        print(f"{name:30}", *(f"{pick(clock):9.2f}" for clock in ms.T for pick in (np.min, np.median)))
