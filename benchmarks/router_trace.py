"""Replay a trace on four tiny servers behind each router, and on one server that has all their cache.

Prompts are text, which every router can read, and no request names a conversation. Routers differ by less than a
machine's pace can change within a minute, and the first to use a server or a pool pays for touching its memory. So each
has servers and a pool of its own, and they take turns of a few seconds at most.
"""

import math
import shutil
import subprocess
import tempfile
from collections import Counter
from itertools import chain, cycle, islice, permutations, product
from pathlib import Path
from statistics import mean, stdev
from string import ascii_lowercase

import psutil
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.servers import start_server
from kvrelay.bench.client import ServerClient
from kvrelay.bench.cluster import Cluster, free_port
from kvrelay.bench.load.driver import Call, Driver, FixedCalls, distinct_calls
from kvrelay.bench.load.figures import Hits
from kvrelay.bench.load.trace import trace_calls
from kvrelay.bench.prompts import Prompts
from kvrelay.bench.trace_file import Excerpt, read_trace
from kvrelay.system.sizes import GIB
from tests.support.waiting import eventually

SHAPE = Path(__file__).parents[1] / "examples" / "tiny-llama-shape"
WORDS = ["".join(letters) for letters in islice(product(ascii_lowercase, repeat=4), 0, 1024 * 443, 443)]
"""With its space a token has five characters, so our router's guess of four is off, as it is on real text."""
REPLY_TOKENS = 4
BLOCK = 32
TURN_REQUESTS = 50


class Replay(Excerpt):
    rate_scale = None


class TextPrompts(Prompts):
    def fields(self, server, prompt, max_tokens):
        return super().fields(server, prompt, max_tokens) | {"prompt": " ".join(WORDS[token] for token in prompt)}


def save_model(folder):
    shutil.copytree(SHAPE, folder, dirs_exist_ok=True)
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, WORDS[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(f"{folder}/tokenizer.json")
    Path(folder, "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return folder


def start_vllm_router(program, servers, stack):
    port, urls = free_port(), (each.url for each in servers)
    flags = f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
    command = [program, *flags.split(), "--policy", "cache_aware", "--log-level", "error", "--worker-urls", *urls]
    stack.callback(stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL)).terminate)
    client = ServerClient(f"http://127.0.0.1:{port}")
    eventually(client.is_healthy)
    return client


def start_router(name, cluster, servers, options, stack):
    if name == "vllm-router":
        return start_vllm_router(options.vllm_router, servers, stack)
    return cluster.start_router(servers, "--policy", name).wait_ready().client


def cpu_seconds(servers):
    fronts = [psutil.Process(server.process.popen.pid) for server in servers]
    return sum(sum(each.cpu_times()[:2]) for front in fronts for each in (front, *front.children()))


class Trial:
    """One replay, a turn at a time. It has a salt of its own, and begins with empty caches."""

    def __init__(self, front, servers, rows, options):
        prompts = TextPrompts(len(WORDS), 0)
        for server in servers:
            Driver([server.client], prompts, 2).run(distinct_calls(prompts, "warm-up", 4, 512, REPLY_TOKENS))
            server.client.wait_for_saves()
            server.client.reset_cache()
        excerpt = Replay(limit=None, tokens_per_id=options.tokens_per_id, max_output_tokens=None)
        self._calls = [Call(call.pieces, REPLY_TOKENS) for call in trace_calls(rows, excerpt, prompts)]
        self._servers, self._driver = servers, Driver([front], prompts, options.concurrency)
        self._before = [Counter(server.client.metrics()) for server in servers]
        self._exchanges, self._cpu_s = [], 0
        self.waits = []
        """The mean time to the first token in each turn."""

    @property
    def device_rate(self):
        return Hits.of(self._exchanges, BLOCK).rate_by_source.get("device", 0)

    def play(self, count):
        done, cpu_before = len(self._exchanges), cpu_seconds(self._servers)
        exchanges = self._driver.run(FixedCalls(self._calls[done : done + count]))
        for server in self._servers:
            server.client.wait_for_saves()  # or the next router would pay for them
        self._cpu_s += cpu_seconds(self._servers) - cpu_before
        self._exchanges += exchanges
        self.waits.append(mean(each.reply.first_token_s for each in exchanges))

    def describe(self, joint_rate):
        added = [Counter(each.client.metrics()) - old for each, old in zip(self._servers, self._before, strict=True)]
        requests, computed = (
            max(each[name] for each in added) / mean(each[name] for each in added)
            for name in ("generation_tokens_total", "prompt_tokens_computed_total")
        )
        return (
            f"{self.device_rate:.1%} device hits ({self.device_rate / joint_rate:.0%} of the joint cache's), "
            f"{Hits.of(self._exchanges, BLOCK).rate:.1%} in all; "
            f"busiest server {requests:.2f}x the mean requests, {computed:.2f}x the mean prefill; "
            f"{self._cpu_s / len(self._exchanges) * 1e3:.1f} ms of the servers' CPU for a request; "
            f"mean first token {mean(each.reply.first_token_s for each in self._exchanges) * 1e3:.1f} ms"
        )


def compare(trials, num_requests, joint_rate):
    for order in islice(cycle(permutations(trials.values())), math.ceil(num_requests / TURN_REQUESTS)):
        for trial in order:
            trial.play(TURN_REQUESTS)
    baseline = trials["round-robin"].waits
    for name, trial in trials.items():
        gaps = [(own - other) / mean(baseline) for own, other in zip(trial.waits, baseline, strict=True)]
        error = stdev(gaps) / len(gaps) ** 0.5 if len(gaps) > 1 else math.nan
        share = f"{1 + mean(gaps):.3f} of round-robin's, with a standard error of {error:.3f}"
        print(f"{name}: {trial.describe(joint_rate)} ({share})", flush=True)


def add_options(parser):
    parser.add_argument("trace", type=Path)
    parser.add_argument("--limit", type=int, default=2000)
    parser.add_argument("--tokens-per-id", type=int, default=32)
    parser.add_argument("--servers", type=int, default=4)
    parser.add_argument("--cache-tokens", type=int, default=65536, help="of each server")
    parser.add_argument("--concurrency", type=int, default=8)
    parser.add_argument("--no-pool", action="store_true")
    parser.add_argument("--vllm-router", metavar="PROGRAM", help="also measure its cache-aware policy")


def main(options, stack):
    rows = read_trace(options.trace, options.limit)
    model = save_model(stack.enter_context(tempfile.TemporaryDirectory()))
    cluster = stack.enter_context(Cluster({"OMP_NUM_THREADS": "1"}))  # more would spin on each other's cores

    def start(name, tokens, **settings):
        return start_server(
            cluster, model, name, load_format="dummy", kv_cache_config={"max_tokens": tokens}, **settings
        )

    def start_fleet(name):
        pool = {} if options.no_pool else cluster.start_pool("folder", GIB // 2)
        return [start(f"{name}'s server {number}", options.cache_tokens, **pool) for number in range(options.servers)]

    joint = start("the joint cache", options.servers * options.cache_tokens)
    names = ["cache-aware", "round-robin", *["vllm-router"] * bool(options.vllm_router)]
    fleets = {name: start_fleet(name) for name in names}
    for server in chain([joint], *fleets.values()):
        server.wait_ready()
    alone = Trial(joint.client, [joint], rows, options)
    alone.play(len(rows))
    print(f"one joint cache: {alone.device_rate:.1%} device hits", flush=True)
    joint.process.stop()
    trials = {
        name: Trial(start_router(name, cluster, servers, options, stack), servers, rows, options)
        for name, servers in fleets.items()
    }
    compare(trials, len(rows), alone.device_rate)
