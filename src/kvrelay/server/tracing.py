"""OpenTelemetry spans. They are made when a call has ended, from the times in its records, so no step pays for them."""

import time
from collections.abc import Iterator
from dataclasses import asdict
from urllib.parse import urlsplit

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kvrelay import __version__
from kvrelay.core.record import Record
from kvrelay.web.exchange import Exchange

MAX_CHOICES = 16
"""Of one call, how many get spans. It may have thousands."""
EXPORT_TIMEOUT_S = 2
_FAULTS = ("error", "overloaded")


class Tracer:
    """Spans wait in a bounded queue for a thread to send them, and are dropped if the collector falls behind."""

    def __init__(self, endpoint: str) -> None:
        url = endpoint if urlsplit(endpoint).path.strip("/") else f"{endpoint.rstrip('/')}/v1/traces"
        resource = Resource.create({SERVICE_NAME: "kvrelay"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url, timeout=EXPORT_TIMEOUT_S)))
        self._tracer = self._provider.get_tracer("kvrelay", __version__)

    def report(self, exchange: Exchange) -> None:
        now = time.monotonic()
        epoch = time.time() - now
        # Not `tracestate`, since the library writes a malformed one into the log.
        parent = TraceContextTextMapPropagator().extract({"traceparent": exchange.traceparent})
        name, began = f"{exchange.method} {exchange.route}", _ns(epoch + exchange.began_at)
        span = self._tracer.start_span(name, parent, SpanKind.SERVER, _of_call(exchange), start_time=began)
        if str(exchange.status).startswith("5") or any(outcome in _FAULTS for outcome in exchange.outcomes):
            span.set_status(StatusCode.ERROR)
        for record in exchange.records[:MAX_CHOICES] if span.is_recording() else ():
            self._report_choice(record, set_span_in_context(span), epoch, now)
        span.end(_ns(epoch + now))

    def close(self) -> None:
        self._provider.shutdown()

    def _report_choice(self, record: Record, parent: Context, epoch: float, now: float) -> None:
        began = _ns(epoch + record.submitted_at)
        span = self._tracer.start_span("generate", parent, attributes=_of_choice(record), start_time=began)
        for name, start, end in _phases(record):
            phase = self._tracer.start_span(name, set_span_in_context(span), start_time=_ns(epoch + start))
            phase.end(_ns(epoch + end))
        has_finished = record.outcome in ("stop", "length") and record.last_token_at
        span.end(_ns(epoch + (has_finished or now)))


def _phases(record: Record) -> Iterator[tuple[str, float, float]]:
    """The engine tells of them with the first token, and its times are counted here from the submission."""
    first, zero = record.first_token_at, record.submitted_at
    if first is None:
        return
    computes_from = zero + (record.queued_seconds or 0)
    yield "queue", zero, computes_from
    if record.lookup:
        yield "lookup", zero + record.lookup.start, zero + record.lookup.end
    if record.load:
        computes_from = zero + record.load.end
        yield "load", zero + record.load.start, computes_from
    yield "prefill", min(computes_from, first), first
    if record.last_token_at and record.output_tokens > 1:
        yield "decode", first, record.last_token_at


def _of_call(exchange: Exchange) -> dict[str, str | int]:
    if isinstance(exchange.status, str):
        return {"kvrelay.request_id": exchange.id, "rpc.response.status_code": exchange.status}
    return {
        "kvrelay.request_id": exchange.id,
        "http.request.method": exchange.method,
        "http.route": exchange.route,
        "http.response.status_code": exchange.status,
    }


def _of_choice(record: Record) -> dict[str, str | int]:
    return {
        "gen_ai.request.model": record.model,
        "gen_ai.usage.input_tokens": record.prompt_tokens,
        "gen_ai.usage.output_tokens": record.output_tokens,
        "kvrelay.outcome": record.outcome or "cancelled",
        **{f"kvrelay.cached_tokens.{source}": count for source, count in asdict(record.cached).items()},
        **({"kvrelay.cache_miss": record.miss} if record.miss else {}),
    }


def _ns(seconds: float) -> int:
    return round(seconds * 1e9)
