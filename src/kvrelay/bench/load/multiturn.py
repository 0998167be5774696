"""`kvrelay bench multiturn`: the same conversations without and with a pool, or under each reuse policy."""

import random
from dataclasses import asdict, dataclass
from typing import get_args

import numpy as np

from kvrelay.bench.load.driver import Call, Driver, Exchange
from kvrelay.bench.load.measure import STEPS_A_RUN, measure, require_context, warm_up_tokens
from kvrelay.bench.load.report import Report, compare
from kvrelay.bench.output import progress
from kvrelay.bench.prompts import Prompts, Tokens
from kvrelay.bench.target import Conditions, ServerPlan, Target, TargetOptions, pooled_servers
from kvrelay.config.settings import ReusePolicy
from kvrelay.errors import KvRelayError

Setups = dict[str, list[ServerPlan]]
"""The servers of each run, by its label."""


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

    @property
    def final_tokens(self) -> int:
        """The length that each conversation reaches."""
        return self.first_tokens + self.output_tokens + self.turns * (self.input_tokens + self.output_tokens)


class Conversations:
    """A turn's prompt is the history, the real reply and new tokens. It goes to the server after the last turn's."""

    def __init__(self, load: Multiturn, prompts: Prompts) -> None:
        self._load, self._prompts = load, prompts
        self._random = random.Random(prompts.seed)
        self._waiting = [self._call(number, 0, ()) for number in range(load.conversations)]

    def __len__(self) -> int:
        return self._load.conversations * (1 + self._load.turns)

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
        return Call((*history, new), self._load.output_tokens, server=number + turn, conversation=number, turn=turn)


def pool_setups(num_servers: int, *, baseline: bool) -> Setups:
    alone = [ServerPlan(plan.name, pooled=False) for plan in pooled_servers(num_servers)]
    return ({"no pool": alone} if baseline else {}) | {"with the pool": pooled_servers(num_servers)}


def policy_setups() -> Setups:
    policies = get_args(get_args(ReusePolicy)[0])
    return {policy: [ServerPlan(f"the {policy} server", pooled=False, reuse_policy=policy)] for policy in policies}


def run_multiturn(options: TargetOptions, load: Multiturn, setups: Setups) -> Report:
    total_tokens = load.conversations * load.final_tokens
    pool_tokens = total_tokens + warm_up_tokens(load.first_tokens, load.servers)
    # With room for every conversation on every server, there would be little to compare.
    target = Target(options, cache_tokens=max(total_tokens // 4, load.final_tokens * 5 // 4), pool_tokens=pool_tokens)
    setups = {"the servers": []} if options.urls else setups
    runs = []
    with progress(len(setups) * (1 + STEPS_A_RUN)) as steps:
        for label, plans in setups.items():  # one after another, as a device seldom holds them all
            steps.begin(f"{label}: waiting for the servers")
            with target.servers(plans) as servers:
                require_context(servers, load.final_tokens)
                driver = Driver(servers, target.prompts(servers[0]), load.concurrency)
                runs.append(measure(label, driver, Conversations(load, driver.prompts), load.first_tokens, steps))
    pooled = bool(options.urls) or any(plan.pooled for plans in setups.values() for plan in plans)
    return compare(Conditions.of(target, servers[0].card, pooled=pooled), asdict(load), runs)
