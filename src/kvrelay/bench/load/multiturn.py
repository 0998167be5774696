"""`kvrelay bench multiturn`: the same conversations under each routing, pool or reuse policy."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, get_args

import numpy as np

from kvrelay.bench.client import ServerClient
from kvrelay.bench.cluster import Cluster, Server
from kvrelay.bench.load.driver import Call, Driver, Exchange
from kvrelay.bench.load.measure import STEPS_A_RUN, measure, require_context, warm_up_tokens
from kvrelay.bench.load.report import Report, Run, compare
from kvrelay.bench.load.snapshots import SnapshotBytes
from kvrelay.bench.output import Steps, progress
from kvrelay.bench.prompts import Prompts, Tokens
from kvrelay.bench.target import Conditions, ServerPlan, Target, TargetOptions, pooled_servers
from kvrelay.config.settings import ReusePolicy
from kvrelay.errors import KvRelayError

Routing = Literal["alternating", "sticky", "router"]
"""A turn goes to the server after the last turn's, to the same one, or through the cache-aware router."""


@dataclass(frozen=True, slots=True)
class Setup:
    plans: list[ServerPlan]
    routings: dict[str, Routing]
    """The runs on these servers, by their labels."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Multiturn:
    conversations: int
    first_tokens: int
    turns: int
    """Follow-ups, after the opening request."""
    input_tokens: int
    output_tokens: int
    concurrency: int
    order: str
    """Which waiting conversation speaks next: the one that has waited longest (`round-robin`), or any (`random`)."""
    servers: int
    restart: bool = False
    """Replace the servers after half of the follow-ups, and measure the other half."""

    @property
    def final_tokens(self) -> int:
        """The length that each conversation reaches."""
        return self.first_tokens + self.output_tokens + self.turns * (self.input_tokens + self.output_tokens)


class Conversations:
    """A turn's prompt is the history, the real reply and new tokens. They go on from any `earlier` exchanges."""

    def __init__(
        self, load: Multiturn, prompts: Prompts, routing: Routing = "alternating", earlier: Sequence[Exchange] = ()
    ) -> None:
        self._load, self._prompts, self._step = load, prompts, int(routing == "alternating")
        self._random = random.Random(prompts.seed)
        self._count = load.conversations * (1 + load.turns) - len(earlier)
        self._waiting = [] if earlier else [self._call(number, 0, ()) for number in range(load.conversations)]
        for last in {each.call.conversation: each for each in earlier}.values():
            self.finish(last)

    def __len__(self) -> int:
        return self._count

    def take(self) -> Call | None:
        if not self._waiting:
            return None
        return self._waiting.pop(self._random.randrange(len(self._waiting)) if self._load.order == "random" else 0)

    def finish(self, exchange: Exchange) -> None:
        call, reply = exchange.call, exchange.reply.token_ids
        if len(reply) != call.max_tokens:
            raise KvRelayError(f"a reply of {call.max_tokens} tokens had {len(reply)} ids; is return_token_ids known?")
        if call.conversation is not None and call.turn < self._load.turns:
            history = (*call.pieces, np.array(reply, dtype=np.int32))
            self._waiting.append(self._call(call.conversation, call.turn + 1, history))

    def _call(self, number: int, turn: int, history: tuple[Tokens, ...]) -> Call:
        new = self._prompts.tokens(self._load.input_tokens if turn else self._load.first_tokens, "turn", number, turn)
        server = number + turn * self._step
        return Call((*history, new), self._load.output_tokens, server=server, conversation=number, turn=turn)


def pool_setups(num_servers: int, *, baseline: bool) -> list[Setup]:
    """Sticky routing is first, as the others are set against it: it is what one would run without a pool."""
    plans = pooled_servers(num_servers)
    alone = Setup(
        [replace(plan, pooled=False) for plan in plans], {"sticky, no pool": "sticky", "no pool": "alternating"}
    )
    pooled = Setup(plans, {"with the pool": "alternating", "router and pool": "router"})
    return [alone, pooled] if baseline else [pooled]


def policy_setups() -> list[Setup]:
    return [
        Setup([ServerPlan(f"the {policy} server", pooled=False, reuse_policy=policy)], {policy: "sticky"})
        for policy in get_args(get_args(ReusePolicy)[0])
    ]


def run_multiturn(options: TargetOptions, load: Multiturn, setups: list[Setup]) -> Report:
    total_tokens = load.conversations * load.final_tokens
    most_runs = max(len(setup.routings) for setup in setups)
    pool_tokens = most_runs * (total_tokens + warm_up_tokens(load.first_tokens, load.servers))
    # With room for every conversation on every server, there would be little to compare.
    cache_tokens = max(total_tokens // 4, load.final_tokens * 5 // 4)
    streams, requests = load.concurrency, most_runs * (load.conversations * (1 + load.turns) + load.servers)
    target = Target(options, cache_tokens=cache_tokens, pool_tokens=pool_tokens, streams=streams, requests=requests)
    with progress(sum(1 + STEPS_A_RUN * len(setup.routings) for setup in setups)) as steps:
        # One after another, as a device seldom holds them all.
        results = [each for setup in setups for each in _run_setup(target, load, setup, steps)]
    runs, cards = zip(*results, strict=True)
    pooled = bool(options.urls) or any(plan.pooled for setup in setups for plan in setup.plans)
    return compare(Conditions.of(target, cards[0], pooled=pooled), asdict(load), list(runs))


class _Trial:
    """One run's conversations, which may outlive their servers."""

    def __init__(self, label: str, routing: Routing, load: Multiturn, prompts: Prompts) -> None:
        self.routing = routing
        self._label, self._load, self._prompts = label, load, prompts
        self._earlier: list[Exchange] = []

    def play_first_half(self, fronts: list[ServerClient]) -> None:
        half = Conversations(replace(self._load, turns=self._load.turns // 2), self._prompts, self.routing)
        self._earlier = Driver(fronts, self._prompts, self._load.concurrency).run(half)

    def measure(
        self, servers: list[ServerClient], fronts: list[ServerClient], steps: Steps, pool: str | None = None
    ) -> Run:
        direct, front = (Driver(each, self._prompts, self._load.concurrency) for each in (servers, fronts))
        rest = Conversations(self._load, self._prompts, self.routing, self._earlier)
        is_counted = servers[0].engine.get("snapshot_bytes") and not self._earlier
        snapshots = SnapshotBytes(pool, servers[0]) if pool and is_counted else None
        run = measure(
            self._label, direct, rest, self._load.first_tokens, steps, snapshots, through=front, earlier=self._earlier
        )
        return replace(run, snapshot_bytes_over_attention=snapshots.over_attention()) if snapshots else run


def _run_setup(target: Target, load: Multiturn, setup: Setup, steps: Steps) -> Iterator[tuple[Run, dict[str, Any]]]:
    """Each run, with its first server's card."""

    def trials_on(servers: list[ServerClient]) -> list[_Trial]:
        require_context(servers, load.final_tokens)
        return [_Trial(label, routing, load, target.prompts(servers[0])) for label, routing in setup.routings.items()]

    steps.begin("waiting for the servers")
    if clients := [ServerClient(url) for url in target.options.urls]:
        yield from ((trial.measure(clients, clients, steps), clients[0].card) for trial in trials_on(clients))
        return
    with target.launcher(setup.plans) as (cluster, launch):
        servers = launch()
        trials = trials_on([server.client for server in servers])
        if load.restart:
            for trial in trials:
                trial.play_first_half(_fronts(cluster, servers, trial.routing))
            for server in servers:
                server.client.wait_for_saves()
                server.process.stop()
            servers = launch()
        clients = [server.client for server in servers]
        for trial in trials:
            for client in clients:
                client.reset_cache()
            yield trial.measure(clients, _fronts(cluster, servers, trial.routing), steps, cluster.pool), clients[0].card


def _fronts(cluster: Cluster, servers: list[Server], routing: Routing) -> list[ServerClient]:
    return [each.client for each in ([cluster.start_router(servers).wait_ready()] if routing == "router" else servers)]
