"""`kvrelay bench trace`: replays the prefixes of real traffic, and compares the hit rate with the ideal."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from statistics import median_low

from kvrelay.bench.load.driver import Call, Driver, FixedCalls
from kvrelay.bench.load.measure import STEPS_A_RUN, measure, require_context, warm_up_tokens
from kvrelay.bench.load.report import Report, compare
from kvrelay.bench.output import progress
from kvrelay.bench.prompts import Prompts
from kvrelay.bench.target import Conditions, Target, TargetOptions, pooled_servers
from kvrelay.bench.trace_file import Excerpt, TraceRow, read_trace


@dataclass(frozen=True, slots=True, kw_only=True)
class Replay(Excerpt):
    rate_scale: float | None
    """Times the trace's own rate. None sends each request as soon as there is room."""
    concurrency: int
    servers: int


def run_trace(options: TargetOptions, path: Path, replay: Replay) -> Report:
    rows = read_trace(path, replay.limit)
    longest = max(replay.input_tokens(row) + replay.output_tokens(row) for row in rows)
    typical = median_low(map(replay.input_tokens, rows))
    pool_tokens = _distinct_tokens(rows, replay) + warm_up_tokens(typical, replay.servers)
    target = Target(options, cache_tokens=longest * 5 // 4 + 1024, pool_tokens=pool_tokens, requests=len(rows))
    with progress(1 + STEPS_A_RUN) as steps:
        steps.begin("waiting for the servers")
        with target.servers(pooled_servers(replay.servers)) as servers:
            require_context(servers, longest)
            driver = Driver(servers, target.prompts(servers[0]), replay.concurrency)
            run = measure("the replay", driver, FixedCalls(trace_calls(rows, replay, driver.prompts)), typical, steps)
    return compare(Conditions.of(target, servers[0].card), {"trace": path.name, **asdict(replay)}, [run])


def trace_calls(rows: list[TraceRow], replay: Replay, prompts: Prompts) -> Iterator[Call]:
    """In the order of their timestamps, taking turns over the servers. An id always stands for the same tokens."""
    tokens_of = cache(lambda hash_id: prompts.tokens(replay.tokens_per_id, "trace", hash_id))
    rows = sorted(rows, key=lambda row: row.timestamp)
    for number, row in enumerate(rows):
        *whole, last = map(tokens_of, row.hash_ids)
        pieces = (*whole, last[: replay.input_tokens(row) - len(whole) * replay.tokens_per_id])
        due_s = (row.timestamp - rows[0].timestamp) / 1000 / replay.rate_scale if replay.rate_scale else None
        yield Call(pieces, replay.output_tokens(row), server=number, due_s=due_s)


def _distinct_tokens(rows: list[TraceRow], replay: Replay) -> int:
    ids = {hash_id for row in rows for hash_id in row.hash_ids}
    return len(ids) * replay.tokens_per_id + sum(map(replay.output_tokens, rows))
