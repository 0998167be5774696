"""The disaggregation benchmark: how much long prompts hold up running streams, in each shape of two servers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace

from kvrelay.bench.client import ServerClient
from kvrelay.bench.conditions import Conditions
from kvrelay.bench.load.calls import Call, FixedCalls
from kvrelay.bench.load.driver import Driver
from kvrelay.bench.load.measure import STEPS_A_RUN, measure, require_context
from kvrelay.bench.load.report import Report, Run, compare
from kvrelay.bench.load.streams import PROMPT_TOKENS, Streams
from kvrelay.bench.progress import Steps, progress
from kvrelay.bench.target import ServerPlan, Target, TargetOptions
from kvrelay.config.settings import CacheTransceiverConfig

_AGGREGATED, _DISAGGREGATED = "aggregated", "disaggregated"
_SPARE_TOKENS_A_REQUEST = 96


@dataclass(frozen=True, slots=True, kw_only=True)
class Interference:
    requests: int
    """The long prompts. Each asks for one token."""
    input_tokens: int
    concurrency: int
    rate: float | None
    """Long prompts a second. None sends each as soon as there is room."""
    streams: int
    stream_tokens: int

    @property
    def cache_tokens(self) -> int:
        """Enough for one server to hold all that is in flight."""
        long, stream = self.input_tokens, PROMPT_TOKENS + self.stream_tokens
        return (self.concurrency + 1) * (long + _SPARE_TOKENS_A_REQUEST) + self.streams * (
            stream + _SPARE_TOKENS_A_REQUEST
        )


def run_disaggregated(options: TargetOptions, load: Interference) -> Report:
    target = Target(options, cache_tokens=load.cache_tokens, pool_tokens=None)
    labels, runs = options.urls or [_AGGREGATED, _DISAGGREGATED], []
    with progress(len(labels) * (1 + STEPS_A_RUN)) as steps:
        for label in labels:  # one after another, as a device seldom holds them all
            steps.begin(f"{label}: waiting for the servers")
            with _router(target, label) as (router, servers):
                run = _run(label, router, target, load, steps)
                runs.append(replace(run, computed_again_share=_computed_again(*servers)) if servers else run)
    return compare(Conditions.of(target, router.card, pooled=bool(options.urls)), asdict(load), runs)


@contextmanager
def _router(target: Target, label: str) -> Iterator[tuple[ServerClient, list[ServerClient]]]:
    """With its context and generation servers, if it has those and they were started here."""
    if target.options.urls:
        yield ServerClient(label), []
    elif label == _AGGREGATED:
        with target.start([ServerPlan(f"server {n}", pooled=False) for n in (1, 2)]) as (cluster, servers):
            yield cluster.start_router(servers).wait_ready().client, []
    else:
        sections = {"cache_transceiver_config": target.settings.cache_transceiver_config or CacheTransceiverConfig()}
        plans = [ServerPlan(f"the {job} server", pooled=False, sections=sections) for job in ("context", "generation")]
        with target.start(plans) as (cluster, (context, generation)):
            router = cluster.start_router([generation], context=[context]).wait_ready()
            yield router.client, [context.client, generation.client]


def _run(label: str, router: ServerClient, target: Target, load: Interference, steps: Steps) -> Run:
    require_context([router], max(load.input_tokens + 1, PROMPT_TOKENS + load.stream_tokens))
    prompts = target.prompts(router)
    calls = FixedCalls(
        Call((prompts.tokens(load.input_tokens, "long", number),), 1, due_s=load.rate and number / load.rate)
        for number in range(load.requests)
    )
    streams = Streams(router, prompts, load.streams, load.stream_tokens)
    run = measure(label, Driver([router], prompts, load.concurrency), calls, load.input_tokens, steps, streams)
    return replace(run, streams=streams.gaps)


def _computed_again(context: ServerClient, generation: ServerClient) -> float:
    """A failed hand-off gives no error, so only this shows it."""
    first, again = (server.metrics()["prompt_tokens_computed_total"] for server in (context, generation))
    return again / first if first else 1
