"""`kvrelay bench throughput`: what a pool costs when nothing ever hits."""

from dataclasses import asdict, dataclass, replace

from kvrelay.bench.client import ServerClient
from kvrelay.bench.load.driver import Call, Driver, FixedCalls
from kvrelay.bench.load.measure import STEPS_A_RUN, measure, require_context, warm_up_tokens
from kvrelay.bench.load.mixes import mix_fields
from kvrelay.bench.load.report import Report, Run, compare
from kvrelay.bench.load.waves import Wave, wave_prompts, with_floors
from kvrelay.bench.output import Steps, progress
from kvrelay.bench.target import Conditions, ServerPlan, Target, TargetOptions

_SERVERS = (ServerPlan("pool off", pooled=False), ServerPlan("pool on"))
_SPARE_TOKENS_A_STREAM = 96
"""For rounding up to whole blocks, and for pages that a save still holds."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Throughput:
    requests: int
    input_tokens: int
    output_tokens: int
    concurrency: int
    decode_input_tokens: int
    """The prompts of the one wave of requests in which the decode step is timed."""
    mix: str

    @property
    def longest_tokens(self) -> int:
        return max(self.input_tokens, self.decode_input_tokens) + self.output_tokens

    @property
    def total_tokens(self) -> int:
        wave = self.concurrency * (self.decode_input_tokens + self.output_tokens)
        return self.requests * (self.input_tokens + self.output_tokens) + wave + warm_up_tokens(self.input_tokens, 1)


def run_throughput(options: TargetOptions, load: Throughput, compute_floors: bool) -> Report:
    cache_tokens = load.concurrency * (load.longest_tokens + _SPARE_TOKENS_A_STREAM)
    target = Target(
        options,
        cache_tokens=cache_tokens,
        pool_tokens=load.total_tokens,
        streams=load.concurrency,
        requests=load.requests,
    )
    labels = options.urls or [plan.name for plan in _SERVERS]
    with progress(1 + len(labels) * (STEPS_A_RUN + 1) + compute_floors) as steps:
        steps.begin("waiting for the servers")
        with target.servers(_SERVERS) as servers:
            require_context(servers, load.longest_tokens)
            results = [_run(label, each, target, load, steps) for label, each in zip(labels, servers, strict=True)]
        conditions, waves = Conditions.of(target, servers[0].card), [wave for _, wave in results]
        if compute_floors:
            steps.begin("measuring the floor")
            prompts = wave_prompts(target.prompts(servers[0]), load.concurrency, load.decode_input_tokens)
            waves = with_floors(waves, prompts, target, conditions)
    runs = [replace(run, decode=wave.decode) for (run, _), wave in zip(results, waves, strict=True)]
    return compare(conditions, asdict(load), runs)


def _run(label: str, server: ServerClient, target: Target, load: Throughput, steps: Steps) -> tuple[Run, Wave]:
    driver = Driver([server], target.prompts(server), load.concurrency)
    calls = FixedCalls(
        Call(
            (driver.prompts.tokens(load.input_tokens, "throughput", number),),
            load.output_tokens,
            fields=mix_fields(load.mix, number % load.concurrency, load.output_tokens),
        )
        for number in range(load.requests)
    )
    run = measure(label, driver, calls, load.input_tokens, steps)
    steps.begin(f"{label}: timing the decode step")
    prompts = wave_prompts(driver.prompts, load.concurrency, load.decode_input_tokens)
    wave = Wave.run(driver, prompts, load.mix, load.output_tokens)
    server.wait_for_saves()  # or they would run into the next server's turn
    return replace(run, saved_share=_saved_share(run, server, load)), wave


def _saved_share(run: Run, server: ServerClient, load: Throughput) -> float | None:
    blocks = load.requests * ((load.input_tokens + load.output_tokens - 1) // server.block_tokens)
    is_hybrid = server.engine.get("snapshot_bytes")  # only its scheduler knows how many snapshots it made
    if is_hybrid or not (blocks and any(name.startswith("pool_") for name in run.counters)):
        return None
    pages_a_block = server.metrics()["pages_capacity"] // (server.engine["cache_tokens"] // server.block_tokens)
    return float(run.counters.get("pool_pages_saved_total", 0) / (blocks * pages_a_block))
