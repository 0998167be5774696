"""Time what a frozen Mooncake master costs a request, and a stream that is running."""

import os
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count, pairwise
from pathlib import Path
from statistics import median

from benchmarks.servers import complete, pool_health, start_server
from kvrelay.bench.cluster import Cluster
from tests.support.models import random_prompt, reference_tokens, save_tiny_model
from tests.support.mooncake import Master
from tests.support.waiting import eventually

LOAD_TIMEOUT_MS = 2000
MAX_GAP_MS = 250
ROUNDS = 5
PROMPT_TOKENS = 1025
_LATER_REQUESTS = 3
_STREAM_TOKENS = 30_000
_seeds = count()


class Rig:
    def __init__(self, folder, stack):
        self.model = save_tiny_model(folder / "model", max_position_embeddings=2 * _STREAM_TOKENS)
        self.master = Master(folder)
        stack.callback(self.master.stop)
        cluster = stack.enter_context(Cluster())
        store = {"pool": str(self.master.start().pool), "segment_size": "256MiB", "load_timeout_ms": LOAD_TIMEOUT_MS}
        settings = {"kv_connector_config": {"mooncake_store": store}, "kv_cache_config": {"max_tokens": 65536}}
        self.writer, self.reader = (start_server(cluster, self.model, name, **settings) for name in "ab")
        self.writer.wait_ready()
        self.reader.wait_ready()

    def new_prompt(self, *, pooled):
        prompt = random_prompt(PROMPT_TOKENS, next(_seeds))
        if pooled:
            complete(self.writer, prompt, 1)
            self.writer.client.wait_for_saves()
        return prompt, reference_tokens(self.model, prompt)

    def first_token_ms(self, prompt, expected, *, from_pool):
        reply = complete(self.reader, prompt, len(expected), stream=True)
        assert reply.tokens == expected
        assert reply.cached["pool"] == from_pool
        return 1000 * reply.arrivals[0]


def measure_round(rig):
    """All requests run beside the stream, so that the cold one is a fair yardstick."""
    cold = rig.new_prompt(pooled=False)
    hit, first, *later = (rig.new_prompt(pooled=True) for _ in range(2 + _LATER_REQUESTS))
    running, enough = threading.Event(), threading.Event()

    def hang_up(_):
        running.set()
        return enough.is_set()

    with ThreadPoolExecutor() as threads:
        stream = threads.submit(complete, rig.reader, [5], _STREAM_TOKENS, stream=True, hang_up=hang_up)
        try:
            assert running.wait(30)
            times = {"cold": [rig.first_token_ms(*cold, from_pool=0)]}
            times["hit"] = [rig.first_token_ms(*hit, from_pool=PROMPT_TOKENS - 1)]
            rig.master.freeze()
            times["frozen, first request"] = [rig.first_token_ms(*first, from_pool=0)]
            times["frozen, later requests"] = [rig.first_token_ms(*each, from_pool=0) for each in later]
            time.sleep(1)
            assert pool_health(rig.reader) == "degraded" and not stream.done()
        finally:
            enough.set()
            rig.master.thaw()
    eventually(lambda: pool_health(rig.reader) == pool_health(rig.writer) == "ok")
    gaps = (1000 * (after - before) for before, after in pairwise(stream.result().arrivals))
    return times | {"longest gap in the stream": [max(gaps)]}


def main(options, stack):
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    rig = Rig(Path(stack.enter_context(tempfile.TemporaryDirectory())), stack)
    rounds = [measure_round(rig) for _ in range(ROUNDS)]
    ms = {name: [value for each in rounds for value in each[name]] for name in rounds[0]}
    for name, values in ms.items():
        print(f"{name:28} median {median(values):6.0f} ms, worst {max(values):6.0f} ms, of {len(values)}")
    assert max(ms["frozen, first request"]) <= median(ms["cold"]) + LOAD_TIMEOUT_MS
    assert max(ms["frozen, later requests"]) <= max(ms["cold"]) + MAX_GAP_MS
    assert max(ms["longest gap in the stream"]) <= MAX_GAP_MS
