"""Warms servers up, and measures one run of a workload on them."""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from kvrelay.bench.client import ServerClient
from kvrelay.bench.load.driver import Call, Driver, Exchange, FixedCalls, Workload, distinct_calls
from kvrelay.bench.load.figures import Drafts, Hits, Speed
from kvrelay.bench.load.report import Run
from kvrelay.bench.output import Steps
from kvrelay.errors import ConfigError

STEPS_A_RUN = 2
_SHORT_TOKENS = 16
_WARM_UP_REPLY_TOKENS = 8


def warm_up_tokens(prompt_tokens: int, num_servers: int) -> int:
    """What the warm-up leaves in the pool. Its short prompts fill no block."""
    return prompt_tokens * num_servers


def require_context(servers: Sequence[ServerClient], tokens: int) -> None:
    """Now, and not when the longest request comes up."""
    for server in servers:
        if tokens > (context := server.card.get("max_model_len") or tokens):
            raise ConfigError(f"the longest request has {tokens:,} tokens, but the model's context is {context:,}")


def measure(
    label: str,
    driver: Driver,
    workload: Workload,
    typical_prompt_tokens: int,
    steps: Steps,
    beside: AbstractContextManager[object] | None = None,
    *,
    through: Driver | None = None,
    earlier: Sequence[Exchange] = (),
) -> Run:
    """`beside` is entered for the time of the workload, and `through` sends it to a router in front of the servers.

    The ideal cache begins with what the `earlier` exchanges computed.
    """
    steps.begin(f"{label}: warming up")
    _warm_up(driver, typical_prompt_tokens)
    ours = [server for server in driver.servers if server.engine]
    before = _counters(ours)
    steps.begin(label)
    with beside or nullcontext():
        exchanges = (through or driver).run(workload, steps.count)
    drain_s = _drain(ours)
    counters = _counters(ours) - before
    return Run(
        label=label,
        cache_tokens=min((server.engine["cache_tokens"] for server in ours), default=None),
        speed=Speed.of(exchanges),
        hits=Hits.of(exchanges, driver.servers[0].block_tokens, earlier),
        drain_s=drain_s if counters["pool_pages_saved_total"] else None,
        counters=dict(counters),
        drafts=Drafts.of(counters, exchanges),
    )


def _warm_up(driver: Driver, prompt_tokens: int) -> None:
    """On every server: a prefill, a hit from its neighbour, and a full batch. Each may compile something."""
    prompts, numbers = driver.prompts, range(len(driver.servers))
    for shift in (0, 1):
        long = (prompts.tokens(prompt_tokens, "long warm-up", number) for number in numbers)
        driver.run(FixedCalls(Call((prompt,), 1, server=number + shift) for number, prompt in enumerate(long)))
        _drain(driver.servers)
    driver.run(distinct_calls(prompts, "short warm-up", driver.concurrency, _SHORT_TOKENS, _WARM_UP_REPLY_TOKENS))
    _drain(driver.servers)


def _drain(servers: Sequence[ServerClient]) -> float:
    began = time.perf_counter()
    for server in servers:
        server.wait_for_saves()
    return time.perf_counter() - began


def _counters(servers: Sequence[ServerClient]) -> Counter[str]:
    totals = Counter[str]()
    for server in servers:
        totals.update({name: value for name, value in server.metrics().items() if name.endswith("_total")})
    return totals
