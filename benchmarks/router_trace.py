"""Replay a trace on four tiny servers behind each router, and on one server that has all their cache.

Prompts are text, which every router can read, and no request names a conversation. With a pool every router
leaves the servers the same tokens to compute, so they differ by less than a machine's pace can change within a minute.
The routers therefore take turns, in an order that is reversed for each round.
"""

import shutil
import subprocess
import tempfile
from collections import Counter, defaultdict
from contextlib import ExitStack
from itertools import islice, product
from pathlib import Path
from statistics import mean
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
    router = cluster.start_router(servers, "--policy", name)
    stack.callback(router.process.stop)
    return router.wait_ready().client


def cpu_seconds(servers):
    fronts = [psutil.Process(server.process.popen.pid) for server in servers]
    return sum(sum(each.cpu_times()[:2]) for front in fronts for each in (front, *front.children()))


def replay(label, front, servers, rows, options, joint_rate=None):
    """Each replay has a salt of its own, and begins with empty caches."""
    prompts = TextPrompts(len(WORDS), 0)
    for server in servers:
        Driver([server.client], prompts, 2).run(distinct_calls(prompts, "warm-up", 4, 512, REPLY_TOKENS))
        server.client.wait_for_saves()
        server.client.reset_cache()
    excerpt = Replay(limit=None, tokens_per_id=options.tokens_per_id, max_output_tokens=None)
    calls = FixedCalls(Call(call.pieces, REPLY_TOKENS) for call in trace_calls(rows, excerpt, prompts))
    before = [Counter(server.client.metrics()) for server in servers]
    cpu_before = cpu_seconds(servers)
    exchanges = Driver([front], prompts, options.concurrency).run(calls)
    cpu_s = (cpu_seconds(servers) - cpu_before) / len(exchanges)
    added = [Counter(server.client.metrics()) - old for server, old in zip(servers, before, strict=True)]
    hits = Hits.of(exchanges, BLOCK)
    device = hits.rate_by_source.get("device", 0)
    requests, computed = (
        max(each[name] for each in added) / mean(each[name] for each in added)
        for name in ("generation_tokens_total", "prompt_tokens_computed_total")
    )
    first_token_s = mean(each.reply.first_token_s for each in exchanges)
    print(
        f"{label}: {device:.1%} device hits ({device / (joint_rate or device):.0%} of the joint cache's), "
        f"{hits.rate:.1%} in all; busiest server {requests:.2f}x the mean requests, {computed:.2f}x the mean prefill; "
        f"{cpu_s * 1e3:.1f} ms of the servers' CPU for a request; "
        f"mean first token {first_token_s * 1e3:.0f} ms",
        flush=True,
    )
    return device, first_token_s


def add_options(parser):
    parser.add_argument("trace", type=Path)
    parser.add_argument("--limit", type=int, default=2000)
    parser.add_argument("--tokens-per-id", type=int, default=32)
    parser.add_argument("--servers", type=int, default=4)
    parser.add_argument("--cache-tokens", type=int, default=65536, help="of each server")
    parser.add_argument("--concurrency", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=2, help="of replays behind each router")
    parser.add_argument("--no-pool", action="store_true")
    parser.add_argument("--vllm-router", metavar="PROGRAM", help="also measure its cache-aware policy")


def main(options, stack):
    rows = read_trace(options.trace, options.limit)
    model = save_model(stack.enter_context(tempfile.TemporaryDirectory()))
    cluster = stack.enter_context(Cluster({"OMP_NUM_THREADS": "1"}))  # more would spin on each other's cores
    pool = {} if options.no_pool else cluster.start_pool("folder", GIB // 2)

    def start(name, tokens, **settings):
        return start_server(
            cluster, model, name, load_format="dummy", kv_cache_config={"max_tokens": tokens}, **settings
        )

    joint = start("the joint cache", options.servers * options.cache_tokens)
    servers = [start(f"server {number}", options.cache_tokens, **pool) for number in range(options.servers)]
    for server in (joint, *servers):
        server.wait_ready()
    joint_rate, _ = replay("one joint cache", joint.client, [joint], rows, options)
    joint.process.stop()
    names, waits = ["cache-aware", "round-robin", *["vllm-router"] * bool(options.vllm_router)], defaultdict(list)
    for number in range(options.rounds):
        for name in reversed(names) if number % 2 else names:
            with ExitStack() as running:
                front = start_router(name, cluster, servers, options, running)
                waits[name].append(replay(name, front, servers, rows, options, joint_rate)[1])
    for name, each in waits.items():
        share = mean(each) / mean(waits["round-robin"])
        print(f"{name}, all rounds: mean first token {mean(each) * 1e3:.0f} ms, {share:.2f} of round-robin's")
