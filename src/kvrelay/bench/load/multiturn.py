"""The multi-turn benchmark: the same conversations without and with a pool, or under each reuse policy."""

from dataclasses import asdict
from typing import get_args

from kvrelay.bench.conditions import Conditions
from kvrelay.bench.load.conversations import Conversations, Multiturn
from kvrelay.bench.load.driver import Driver
from kvrelay.bench.load.measure import STEPS_A_RUN, measure, require_context, warm_up_tokens
from kvrelay.bench.load.report import Report, compare
from kvrelay.bench.progress import progress
from kvrelay.bench.target import ServerPlan, Target, TargetOptions, pooled_servers
from kvrelay.config.settings import ReusePolicy

Setups = dict[str, list[ServerPlan]]
"""The servers of each run, by its label."""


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
