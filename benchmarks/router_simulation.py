"""Drive the router's policies with a simulated fleet of 256 servers, for hits, balance, time and memory.

The servers are simple: each computes one prompt at a time, and evicts the blocks that it used longest ago.
It fails if the cache-aware policy passes its bounds on time or memory.
"""

import gc
import heapq
import random
import time
import tracemalloc
from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import count, takewhile
from pathlib import Path
from statistics import mean, quantiles

from kvrelay.bench.trace_file import TOKENS_PER_ID, read_trace
from kvrelay.router.cache_aware import MAX_KEYS, CacheAware
from kvrelay.router.policies import LeastLoad, RoundRobin
from kvrelay.router.prompt import Prompt

PREFILL_TOKENS_PER_S = 25_000
POOL_COST = 0.1
TOKEN_GAP_S = 0.015
MAX_CPU_S = 0.003
"""For a request, at the 99th percentile."""
MAX_MIB = 200


@dataclass
class Request:
    at: float
    blocks: tuple
    """Ids of 512 tokens each. Equal ids mean an equal prefix."""
    output_tokens: int
    is_streamed: bool = True
    conversation = None

    def __post_init__(self):
        self.prompt = Prompt.of("".join(f"{block:<{4 * TOKENS_PER_ID}}" for block in self.blocks))


@dataclass(eq=False)
class Server:
    cache_tokens: int
    pool: str = "none"
    load: int = 0
    restarts: int = 0
    requests: int = 0
    busy_until: float = 0
    blocks: OrderedDict = field(default_factory=OrderedDict)

    def take(self, blocks):
        """Returns how many it had."""
        held = len(list(takewhile(self.blocks.__contains__, blocks)))
        for block in reversed(blocks):
            self.blocks[block] = self.blocks.pop(block, None)
        while len(self.blocks) * TOKENS_PER_ID > self.cache_tokens:
            self.blocks.popitem(last=False)
        self.requests += 1
        return held


class Simulation:
    def __init__(self, servers, make_policy):
        self.now, self.servers = 0, servers
        self.policy = make_policy(lambda: self.now)
        self.first_tokens, self.cpu_seconds, self.held, self.blocks = [], [], 0, 0
        self._pool, self._events, self._order = set(), [], count()

    @property
    def hit_rate(self):
        return self.held / self.blocks

    @property
    def worst_load(self):
        return max(each.requests for each in self.servers) / mean(each.requests for each in self.servers)

    def run(self, requests):
        for request in requests:
            while self._events and self._events[0][0] <= request.at:
                self.now, _, happen = heapq.heappop(self._events)
                happen()
            self.now = request.at
            self._send(request)
        return self

    def _send(self, request):
        began = time.thread_time()
        placement = self.policy.place(self.servers, request)
        placing_s, server = time.thread_time() - began, placement.server
        server.load += 1
        server.busy_until = first = max(self.now, server.busy_until) + self._prefill_s(server, request.blocks)
        self.first_tokens.append(first - self.now)
        last = first + request.output_tokens * TOKEN_GAP_S

        def settle():
            began = time.thread_time()
            placement.settle(True)
            self.cpu_seconds.append(placing_s + time.thread_time() - began)

        heapq.heappush(self._events, (first if request.is_streamed else last, next(self._order), settle))
        heapq.heappush(self._events, (last, next(self._order), lambda: setattr(server, "load", server.load - 1)))

    def _prefill_s(self, server, blocks):
        held = server.take(blocks)
        self.held, self.blocks = self.held + held, self.blocks + len(blocks)
        pooled = len(list(takewhile(self._pool.__contains__, blocks[held:])))
        if server.pool == "ok":
            self._pool.update(blocks)
        return 0.01 + (len(blocks) - held - pooled * (1 - POOL_COST)) * TOKENS_PER_ID / PREFILL_TOKENS_PER_S


POLICIES = {"round-robin": lambda _: RoundRobin(), "least-load": lambda _: LeastLoad(), "cache-aware": CacheAware}


def conversations(seed, num_requests, num_servers, requests_per_s):
    """Eight for each server are open at a time. Each begins with one of a few system prompts, of which one is hot."""
    rng, ids, now = random.Random(seed), count(), 0
    systems = [tuple(next(ids) for _ in range(rng.randint(2, 16))) for _ in range(8)]
    histories = [()] * (8 * num_servers)
    for _ in range(num_requests):
        now += rng.expovariate(requests_per_s)
        number = rng.randrange(len(histories))
        history = histories[number] or rng.choices(systems, [8, 1, 1, 1, 1, 1, 1, 1])[0]
        history += tuple(next(ids) for _ in range(rng.randint(1, 12)))
        histories[number] = history if rng.random() < 0.8 and len(history) < 128 else ()
        yield Request(now, history, rng.randint(20, 600))


def joint_hit_rate(requests, cache_tokens):
    cache = Server(cache_tokens)
    return sum(cache.take(each.blocks) for each in requests) / sum(len(each.blocks) for each in requests)


def policy_mib(make_servers, requests):
    """Prompts are made before tracing begins, so the keys, which the index keeps alive, are added by their size."""
    tracemalloc.start()
    policy = Simulation(make_servers(), CacheAware).run(requests).policy
    gc.collect()
    size = tracemalloc.get_traced_memory()[0] + 36 * policy.num_keys
    tracemalloc.stop()
    return size / 2**20, policy.num_keys


def add_options(parser):
    parser.add_argument("--servers", type=int, default=256)
    parser.add_argument("--cache-tokens", type=int, default=400_000, help="of each server")
    parser.add_argument("--requests", type=int, default=30_000)
    parser.add_argument("--rate", type=float, default=2, help="requests a second for each server")
    parser.add_argument("--trace", type=Path, help="in place of made-up conversations, at its own rate")
    parser.add_argument("--pool", action="store_true", help="the servers share an endless pool")
    parser.add_argument("--seed", type=int, default=0)


def main(options, stack):
    if options.trace:
        rows = read_trace(options.trace, options.requests)
        requests = [Request(row.timestamp / 1000, row.hash_ids, row.output_length) for row in rows]
    else:
        requests = list(conversations(options.seed, options.requests, options.servers, options.rate * options.servers))
    gc.freeze()  # a router would not hold the workload

    def make_servers():
        return [Server(options.cache_tokens, "ok" if options.pool else "none") for _ in range(options.servers)]

    print(f"one joint cache: {joint_hit_rate(requests, options.cache_tokens * options.servers):.1%} device hits")
    p99_s = {}
    for name, make_policy in POLICIES.items():
        run = Simulation(make_servers(), make_policy).run(requests)
        cuts = quantiles(run.cpu_seconds, n=100)
        p99_s[name] = cuts[98]
        print(
            f"{name}: {run.hit_rate:.1%} device hits, busiest server {run.worst_load:.2f}x the mean, "
            f"first token {mean(run.first_tokens) * 1e3:.0f} ms (simulated), "
            f"CPU for a request {cuts[49] * 1e3:.2f} ms (p99 {p99_s[name] * 1e3:.2f})"
        )
    mib, keys = policy_mib(make_servers, requests)
    print(f"cache-aware holds {keys:,} keys, of at most {2 * MAX_KEYS:,}, in {mib:.0f} MiB")
    if p99_s["cache-aware"] > MAX_CPU_S or mib > MAX_MIB:
        raise SystemExit(f"cache-aware is not within {MAX_CPU_S * 1e3:g} ms for a request and {MAX_MIB} MiB")
