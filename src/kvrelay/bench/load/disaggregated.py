"""`kvrelay bench disaggregated`: how much long prompts hold up running streams, in each shape of two servers."""

import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import count

from kvrelay.bench.client import REPLY_TIMEOUT_S, ServerClient, TimedReply
from kvrelay.bench.load.driver import Call, Driver, FixedCalls
from kvrelay.bench.load.figures import StreamGaps
from kvrelay.bench.load.measure import STEPS_A_RUN, measure, require_context
from kvrelay.bench.load.report import Report, Run, compare
from kvrelay.bench.output import Steps, progress
from kvrelay.bench.prompts import Prompts
from kvrelay.bench.target import Conditions, ServerPlan, Target, TargetOptions
from kvrelay.config.settings import CacheTransceiverConfig
from kvrelay.errors import KvRelayError

_AGGREGATED, _DISAGGREGATED = "aggregated", "disaggregated"
_SPARE_TOKENS_A_REQUEST = 96
_STREAM_PROMPT_TOKENS = 16
_SETTLING_TOKENS = 8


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
        long = self.input_tokens + _SPARE_TOKENS_A_REQUEST
        stream = _STREAM_PROMPT_TOKENS + self.stream_tokens + _SPARE_TOKENS_A_REQUEST
        return (self.concurrency + 1) * long + self.streams * stream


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
    require_context([router], max(load.input_tokens + 1, _STREAM_PROMPT_TOKENS + load.stream_tokens))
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


class Streams:
    """They run beside a workload, each followed by another when it ends. Entering waits until all are under way."""

    def __init__(self, server: ServerClient, prompts: Prompts, num_streams: int, max_tokens: int) -> None:
        self._server, self._prompts, self._max_tokens = server, prompts, max_tokens
        # Daemons, so that a failure or Ctrl-C does not wait for their next tokens.
        self._threads = [threading.Thread(target=self._run, args=(n,), daemon=True) for n in range(num_streams)]
        self._settled, self._stopped = threading.Semaphore(0), threading.Event()
        self._replies: list[TimedReply] = []
        self._failure: KvRelayError | None = None
        self._began = self._ended = 0.0

    @property
    def gaps(self) -> StreamGaps:
        return StreamGaps.of(self._replies, self._began, self._ended)

    def __enter__(self) -> None:
        for thread in self._threads:
            thread.start()
        if not all(self._settled.acquire(timeout=REPLY_TIMEOUT_S) for _ in self._threads) or self._failure:
            self._stopped.set()
            raise self._failure or KvRelayError(f"the streams were not under way within {REPLY_TIMEOUT_S} s")
        self._began = time.perf_counter()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._ended = time.perf_counter()
        self._stopped.set()
        if error is None:
            for thread in self._threads:
                thread.join(REPLY_TIMEOUT_S)
            if self._failure:
                raise self._failure

    def _run(self, number: int) -> None:
        try:
            self._follow(number)
        except KvRelayError as error:
            self._failure = error
            self._settled.release()

    def _follow(self, number: int) -> None:
        tokens = count(1)
        for turn in count():
            prompt = self._prompts.tokens(_STREAM_PROMPT_TOKENS, "stream", number, turn)
            fields = self._prompts.fields(self._server, prompt, self._max_tokens)
            self._replies.append(reply := TimedReply())
            with closing(self._server.follow(reply, **fields)) as chunks:
                for _ in chunks:
                    if next(tokens) == _SETTLING_TOKENS:
                        self._settled.release()
                    if self._stopped.is_set():
                        return
            if not reply.chunk_times_s:
                raise KvRelayError(f"{self._server.url} sent a stream with no tokens")
