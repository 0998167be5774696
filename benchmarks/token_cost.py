"""Time what a streamed token costs the engine's process and the server's, with no model.

The server, the pipe and the scheduler are real. The executor sleeps for a step, and draws random tokens. Times are
processor time, and leave out what a request costs however short it is.
"""

import os
import random
import socket
import subprocess
import sys
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import psutil

import kvrelay
from kvrelay.config.settings import Settings
from kvrelay.core.layout import CacheSpec, LayerSpec, group_layers
from kvrelay.core.messages import Ready
from kvrelay.core.request import Logprobs
from kvrelay.core.step import StepResult
from kvrelay.core.traits import ModelTraits
from kvrelay.engine.cache.manager import CacheManager
from kvrelay.engine.cache.pages import PageAllocator
from kvrelay.engine.engine import Engine
from kvrelay.engine.runtime import engine_process
from kvrelay.engine.scheduler.scheduler import Scheduler

MODEL, VOCAB = "HuggingFaceTB/SmolLM2-135M-Instruct", 49152
BATCH, BLOCK, PAGES, CONTEXT = 256, 32, 1 << 14, 4096
STEP_VARIABLE = "TOKEN_COST_STEP_MS"
SHORT, LONG = 8, 104
CHAT = {"messages": [{"role": "user", "content": "Hello"}]}
KINDS = {
    "completion": {"prompt": "Hello"},
    "completion, logprobs": {"prompt": "Hello", "logprobs": 5},
    "chat": CHAT,
    "chat, logprobs": CHAT | {"logprobs": True, "top_logprobs": 5},
}


class SleepingExecutor:
    def __init__(self):
        self._step_s = float(os.environ[STEP_VARIABLE]) / 1000
        others = partial(random.Random(1).choices, range(100, VOCAB), k=5)
        self._tokens = random.Random(0).choices(range(100, VOCAB), k=1 << 16)
        self._logprobs = [Logprobs(-0.123456789, tuple((each, -1.23456789) for each in others())) for _ in self._tokens]

    def launch(self, plan):
        draws = [draw for chunk in plan.chunks for draw in chunk.draws]
        first = random.randrange(len(self._tokens) - len(draws))
        drawn = slice(first, first + len(draws))
        logprobs = dict(enumerate(self._logprobs[drawn])) if draws and draws[0].params.logprobs else {}
        result = StepResult(self._tokens[drawn], logprobs)
        return SimpleNamespace(is_done=lambda: False, result=lambda: time.sleep(self._step_s) or result)


def build_engine(settings, *callbacks):
    spec = CacheSpec(group_layers([LayerSpec(None)]), BLOCK, 1, 16, "float32")
    cache = CacheManager(spec, PageAllocator(PAGES, time.monotonic), settings.kv_cache_config, time.monotonic)
    scheduler = Scheduler(settings, ModelTraits(VOCAB, CONTEXT), cache, None, time.monotonic)
    ready = Ready("cpu", "float32", VOCAB, CONTEXT, BLOCK, PAGES * BLOCK, 1, 1, 1, None)
    return Engine(scheduler, SleepingExecutor()), ready


def command(function):
    return [sys.executable, "-c", f"from benchmarks.token_cost import {function}; {function}()"]


def run_engine():
    sys.modules["kvrelay.engine.runtime.build"] = SimpleNamespace(build_engine=build_engine)
    engine_process.main()


def run_server():
    from kvrelay.frontend import client
    from kvrelay.server.run import serve

    def start_engine(arguments, **options):
        return subprocess.Popen([*command("run_engine"), arguments[-1]], **options)

    client.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": start_engine})
    serve(Settings(model=MODEL, load_format="dummy"), "127.0.0.1", int(sys.argv[1]), MODEL, None, grpc=False)


def start(source, stack):
    """Gives a client, the engine's process and the server's."""
    from kvrelay.bench.client import ServerClient

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = os.environ | {"PYTHONPATH": str(source)}
    server = stack.enter_context(psutil.Popen([*command("run_server"), str(port)], env=environment))
    stack.callback(server.terminate)
    client, deadline = ServerClient(f"http://127.0.0.1:{port}"), time.monotonic() + 300
    while not client.is_healthy():
        if server.poll() is not None or time.monotonic() > deadline:
            sys.exit(f"the server of {source} did not start")
        time.sleep(0.2)
    return client, [*server.children(), server]


def wave_seconds(client, processes, fields, tokens):
    before = [sum(process.cpu_times()[:2]) for process in processes]
    client.stream_at_once([fields | {"max_tokens": tokens, "ignore_eos": True}] * BATCH, tokens + 2)  # to their ends
    return [sum(process.cpu_times()[:2]) - began for process, began in zip(processes, before, strict=True)]


def token_seconds(client, processes, fields):
    long, short = (wave_seconds(client, processes, fields, tokens) for tokens in (LONG, SHORT))
    return [(a - b) / (BATCH * (LONG - SHORT)) for a, b in zip(long, short, strict=True)]


def add_options(parser):
    parser.add_argument("--against", type=Path, metavar="SRC", help="another checkout's src, to take turns with")
    parser.add_argument("--rounds", type=int, default=3)
    about = "a server that falls behind writes several tokens at a time, for less"
    parser.add_argument("--step-ms", type=float, default=50, help=about)


def main(options, stack):
    os.environ[STEP_VARIABLE] = str(options.step_ms)
    sources = {"against": options.against, "this": Path(kvrelay.__file__).parents[1]}
    servers = {name: start(source, stack) for name, source in sources.items() if source}
    for server in servers.values():
        wave_seconds(*server, KINDS["chat, logprobs"], LONG)  # to fill the tokenizer's caches
    for kind, fields in KINDS.items():
        costs = defaultdict(list)
        for _ in range(options.rounds):
            for name, server in servers.items():
                costs[name].append(token_seconds(*server, fields))
        for name, rounds in costs.items():
            engine, server = (
                f"{median(s) * 1e6:5.1f} us ({median(s) * BATCH * 1e3:4.1f} ms)" for s in zip(*rounds, strict=True)
            )
            print(f"{kind:21} {name:8} a token (a step of {BATCH}): engine {engine}, server {server}", flush=True)
