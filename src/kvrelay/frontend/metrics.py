"""How long requests wait, and where their prompts come from, for Prometheus."""

import time
from dataclasses import asdict

from prometheus_client import CollectorRegistry, Counter, Histogram

from kvrelay.core.request import CachedTokens, Output, Token
from kvrelay.frontend.client import Deliver

BUCKETS_S = (
    *(0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075),
    *(0.1, 0.15, 0.25, 0.5, 0.75, 1, 1.5, 2.5, 5, 10, 20, 40, 80, 160, 640),
)


class RequestMetrics:
    """Times each token as it comes from the engine, so a slow client does not show here."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._first = self._histogram("time_to_first_token_seconds", "From a request's arrival to its first token")
        self._gap = self._histogram("inter_token_latency_seconds", "From one token of a request to the next")
        self._queue = self._histogram("request_queue_time_seconds", "Time that a request waited to be admitted")
        about = "Prompt tokens, by where their KV came from"
        self._prompt_tokens = Counter("kvrelay_prompt_tokens_total", about, ["source"], registry=self.registry)
        self._count_prompt(0, CachedTokens())  # so that every series exists from the start

    def watching(self, deliver: Deliver, prompt_tokens: int, arrived_at: float | None) -> Deliver:
        """`deliver`, but observed. `arrived_at` is by `time.monotonic`, and None for now."""
        latest = time.monotonic() if arrived_at is None else arrived_at

        def observe(output: Output) -> None:
            nonlocal latest
            if isinstance(output, Token):
                now = time.monotonic()
                self._observe(output, now - latest, prompt_tokens)
                latest = now
            deliver(output)

        return observe

    def _observe(self, token: Token, waited_s: float, prompt_tokens: int) -> None:
        if token.cached is None:
            self._gap.observe(waited_s)
            return
        self._first.observe(waited_s)
        self._count_prompt(prompt_tokens, token.cached)
        if token.queued_seconds is not None:
            self._queue.observe(token.queued_seconds)

    def _count_prompt(self, prompt_tokens: int, cached: CachedTokens) -> None:
        for source, count in {**asdict(cached), "uncached": prompt_tokens - cached.total}.items():
            self._prompt_tokens.labels(source).inc(count)

    def _histogram(self, name: str, about: str) -> Histogram:
        return Histogram(f"kvrelay_{name}", about, buckets=BUCKETS_S, registry=self.registry)
