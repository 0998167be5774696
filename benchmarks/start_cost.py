"""Time a server from its start to its first answer, and show its memory."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import psutil

from kvrelay.bench.cluster import Cluster
from kvrelay.checkpoint.files import resolve_model
from kvrelay.system.sizes import GIB, MIB
from tests.support.models import SMOL, random_prompt

SEGMENT_BYTES = GIB
CACHE_TOKENS = 4096
"""Few, so that one round touches every page. Until then the cache is not all resident."""
ROUNDS, REQUESTS, PROMPT_TOKENS = 4, 64, 65
_seeds = count()


def ask(server, prompt_tokens, max_tokens):
    prompt = random_prompt(prompt_tokens, next(_seeds))
    server.client.stream(prompt=prompt, max_tokens=max_tokens, ignore_eos=True)


def processes(server):
    front = psutil.Process(server.process.popen.pid)
    return [front, *front.children(recursive=True)]


def start(cluster, name, settings):
    began = time.perf_counter()
    server = cluster.start_server(name, SMOL, **settings).wait_ready()
    ask(server, 16, 1)
    seconds, busy = time.perf_counter() - began, sum(sum(each.cpu_times()[:4]) for each in processes(server))
    print(f"{name}: {seconds:.1f} s from start to first answer, and {busy:.1f} s of processor time")
    return server


def overhead_mib(server):
    """Of its two processes, beyond weights, cache and segment."""
    resident, engine = sum(each.memory_info().rss for each in processes(server)), server.client.engine
    return (resident - engine["weight_bytes"] - engine["cache_bytes"] - SEGMENT_BYTES) // MIB


def main(options, stack):
    resolve_model(SMOL)  # so that no download is timed
    with Cluster() as cluster, ThreadPoolExecutor(REQUESTS) as threads:
        settings = {"device": "cpu", "kv_cache_config": {"max_tokens": CACHE_TOKENS}}
        settings |= cluster.start_pool("mooncake", SEGMENT_BYTES)
        first = start(cluster, "the first server", settings)
        start(cluster, "the second server", settings).process.stop()
        for number in range(1, ROUNDS + 1):
            list(threads.map(lambda _: ask(first, PROMPT_TOKENS, 4), range(REQUESTS)))
            first.client.wait_for_saves()
            print(f"after round {number}: {overhead_mib(first)} MiB beyond weights, cache and segment")
