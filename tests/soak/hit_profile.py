"""`python -m tests.soak.hit_profile`: where the time of a long pool hit goes, before and after its pages are copied.

One engine, in its own loop, stores a prompt in real Mooncake. Then it forgets the prompt and reads it back in place,
again and again. All stages but the copy and the last step depend on the number of pages, and not on their size.
"""

import argparse
import gc
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from multiprocessing import Pipe
from pathlib import Path
from random import Random
from statistics import median

from kvrelay.core.request import CachedTokens, Request
from kvrelay.core.sampling import SamplingParams
from kvrelay.llm import engine_process
from kvrelay.llm.messages import ResetCache, Stop, Submit, decode_event, encode
from tests.support.engines import LocalEngine, whole_blocks
from tests.support.mooncake import Master

BLOCK = 32
STAGES = (
    "passing the request",
    "checking and hashing",
    "looking up",
    "taking pages",
    "locating the first batch",
    "copying",
    "taking the report",
    "the last block's step",
    "settling and answering",
)
_DEVICE_STAGES = ("copying", "the last block's step")
_ANSWER_SECONDS = 600


class Calls(list):
    """(began, ended) for each call of a method, or each whose result is wanted."""

    def __init__(self, owner, name, is_wanted=lambda result: True):
        method = getattr(owner, name)

        def timed(*arguments):
            began, result = time.perf_counter(), method(*arguments)
            if is_wanted(result):
                self.append((began, time.perf_counter()))
            return result

        setattr(owner, name, timed)


class Rig:
    def __init__(self, local, stack):
        engine, worker = local.engine, local.worker
        self._watched = (
            Calls(engine, "submit"),
            Calls(engine._connector.scheduler, "reserve_prefix", lambda offer: offer is not None),
            Calls(worker, "start_load_kv"),
            Calls(worker._loader._route.mover, "load"),
            Calls(engine._executor, "launch"),
            Calls(engine._scheduler, "settle"),
        )
        self._connection, theirs = Pipe()
        gc.collect()
        gc.freeze()  # these two as in the engine's own process
        sys.setswitchinterval(engine_process._SWITCH_SECONDS)
        stack.enter_context(ThreadPoolExecutor()).submit(engine_process.EngineLoop(engine, theirs).run)
        stack.callback(self._send, Stop())  # the loop then shuts the engine down

    def hit(self, request):
        """The moments between the stages."""
        self._send(ResetCache())
        time.sleep(0.1)  # for the last request's pages to be renewed
        for calls in self._watched:
            calls.clear()
        sent = time.perf_counter()
        self._send(Submit(request))
        token, answered = self._token(), time.perf_counter()
        assert token.cached == CachedTokens(pool=whole_blocks(request.prompt, BLOCK)), token.cached
        [submit], [offer], [load, *_], copies, [launch], [settle] = self._watched
        return sent, *submit, offer[1], load[0], min(copies)[0], copies[-1][1], launch[0], settle[0], answered

    def _send(self, command):
        self._connection.send_bytes(encode(command))

    def _token(self):
        while self._connection.poll(_ANSWER_SECONDS):
            if tokens := decode_event(self._connection.recv_bytes()).tokens:
                return tokens[0]
        raise TimeoutError("the engine gave no token")


def measure(options, stack):
    master = Master(Path(stack.enter_context(tempfile.TemporaryDirectory())))
    stack.callback(master.stop)
    store = {"pool": str(master.start().pool), "segment_size": options.segment_size}
    local = LocalEngine(
        options.model,
        {"tokens_per_block": BLOCK, "max_tokens": 2 * options.tokens},
        device=options.device,
        load_format="dummy",
        kv_connector_config={"mooncake_store": store},
    )
    prompt = Random(0).choices(range(local.ready.vocab_size), k=options.tokens)
    answer = local.submit(prompt, max_tokens=1)
    local.run_until(lambda: answer.is_done and local.engine.is_idle, _ANSWER_SECONDS)
    rig, params = Rig(local, stack), SamplingParams(max_tokens=1, temperature=0)
    hits = [rig.hit(Request(number, prompt, params)) for number in range(1, options.repeats + 2)]
    return [dict(zip(STAGES, (b - a for a, b in pairwise(moments)), strict=True)) for moments in hits[1:]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="examples/tiny-llama-shape")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--repeats", type=int, default=50)
    parser.add_argument("--segment-size", help="by default 8GiB on a GPU, and 256MiB on the CPU")
    options = parser.parse_args()
    options.segment_size = options.segment_size or ("256MiB" if options.device == "cpu" else "8GiB")
    with ExitStack() as stack:
        hits = measure(options, stack)
    rows = {stage: [hit[stage] for hit in hits] for stage in STAGES}
    rows["all but copying and the step"] = [sum(hit[s] for s in STAGES if s not in _DEVICE_STAGES) for hit in hits]
    rows["all"] = [sum(hit.values()) for hit in hits]
    print(f"{f'ms, of {len(hits)} hits':30} {'least':>7} {'median':>7} {'worst':>7}")
    for name, seconds in rows.items():
        print(f"{name:30}", *(f"{1000 * pick(seconds):7.2f}" for pick in (min, median, max)))


if __name__ == "__main__":
    main()
