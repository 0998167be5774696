"""How requests end, how long they wait, and where their prompts come from, for Prometheus."""

import time
from collections.abc import Iterable
from dataclasses import asdict
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram

from kvrelay.core.record import Outcome, Record
from kvrelay.core.request import MissReason, Output, Source, Token
from kvrelay.frontend.client import Deliver
from kvrelay.system.series import drop_other_models

BUCKETS_S = (
    *(0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075),
    *(0.1, 0.15, 0.25, 0.5, 0.75, 1, 1.5, 2.5, 5, 10, 20, 40, 80, 160, 640),
)
_TIERS_SLOWEST_FIRST = ("disk", "pool", "host")


class RequestMetrics:
    """Times each token as it comes from the engine, so a slow client does not show here.

    Every series exists from the start, since Prometheus sees no rise in one that is new.
    """

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._base_model, self._adapters = "", frozenset[str]()
        self._first = self._histogram("time_to_first_token_seconds", "From a request's arrival to its first token")
        self._gap = self._histogram("inter_token_latency_seconds", "From one token of a request to the next")
        self._queue = self._histogram("request_queue_time_seconds", "Time that a request waited to be admitted")
        self._whole = self._histogram("request_duration_seconds", "From a request's arrival to the end of its reply")
        self._load = self._histogram("load_duration_seconds", "Of a request's load, by its slowest tier", ("tier",))
        self._lookup = self._histogram("lookup_duration_seconds", "Time that a request waited for its lookup", ())
        self._requests = self._counter("requests_total", "Requests that have ended", "model", "outcome")
        self._misses = self._counter("cache_misses_total", "Requests whose hit fell short, by the cause", "reason")
        self._prompt_tokens = self._counter("prompt_tokens_total", "By where their KV came from", "source")
        _create(self._load, _TIERS_SLOWEST_FIRST)
        _create(self._misses, get_args(MissReason))
        _create(self._prompt_tokens, (*get_args(Source), "uncached"))

    def name_models(self, base_model: str, adapters: Iterable[str]) -> None:
        """A request that outlasts its adapter brings a series back, until the next call."""
        self._base_model, self._adapters = base_model, frozenset(adapters)
        models, histograms = {base_model, *self._adapters}, (self._first, self._gap, self._queue, self._whole)
        for metric in (*histograms, self._requests):
            drop_other_models(metric, models)
        for model in (base_model, *self._adapters):
            for histogram in histograms:
                histogram.labels(model)
            _create(self._requests, get_args(Outcome), model)

    def begin(self, adapter: str | None, prompt_tokens: int, arrived_at: float | None) -> Record:
        """`arrived_at` is by `time.monotonic`, and None for now. An unknown adapter is a client's text, so no label."""
        now = time.monotonic()
        model = adapter if adapter and adapter in self._adapters else self._base_model
        return Record(model, prompt_tokens, arrived_at or now, now)

    def observing(self, record: Record, deliver: Deliver) -> Deliver:
        gap = self._gap.labels(record.model)

        def observe(output: Output) -> None:
            if isinstance(output, Token):
                now = time.monotonic()
                if record.last_token_at is None:
                    self._observe_first(record, output, now)
                else:
                    gap.observe(now - record.last_token_at)
                record.last_token_at = now
                record.output_tokens += 1
            deliver(output)

        return observe

    def end(self, record: Record, outcome: Outcome, miss: MissReason | None = None) -> None:
        """The first outcome stands."""
        if record.outcome:
            return
        record.outcome, record.miss = outcome, miss
        self._requests.labels(record.model, outcome).inc()
        if miss:
            self._misses.labels(miss).inc()
        if outcome in ("stop", "length") and record.last_token_at:
            self._whole.labels(record.model).observe(record.last_token_at - record.arrived_at)

    def _observe_first(self, record: Record, token: Token, now: float) -> None:
        record.first_token_at, record.cached = now, token.cached or record.cached
        record.queued_seconds, record.lookup, record.load = token.queued_seconds, token.lookup, token.load
        self._first.labels(record.model).observe(now - record.arrived_at)
        by_source = asdict(record.cached)
        for source, count in {**by_source, "uncached": record.prompt_tokens - record.cached.total}.items():
            self._prompt_tokens.labels(source).inc(count)
        if token.queued_seconds is not None:
            self._queue.labels(record.model).observe(token.queued_seconds)
        if token.lookup:
            self._lookup.observe(token.lookup.end - token.lookup.start)
        if token.load and (tier := next(filter(by_source.get, _TIERS_SLOWEST_FIRST), None)):
            self._load.labels(tier).observe(token.load.end - token.load.start)

    def _histogram(self, name: str, about: str, labels: tuple[str, ...] = ("model",)) -> Histogram:
        return Histogram(f"kvrelay_{name}", about, labels, buckets=BUCKETS_S, registry=self.registry)

    def _counter(self, name: str, about: str, *labels: str) -> Counter:
        return Counter(f"kvrelay_{name}", about, labels, registry=self.registry)


def _create(metric: Counter | Histogram, last_labels: Iterable[str], *first_labels: str) -> None:
    for label in last_labels:
        metric.labels(*first_labels, label)
