"""The router's own figures, for Prometheus. Each server is scraped at its own address."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvrelay.router.router import Router


class RouterCollector(Collector):
    def __init__(self, router: Router) -> None:
        self._router = router

    def collect(self) -> Iterator[Metric]:
        up = GaugeMetricFamily("kvrelay_router_server_up", "1 if the server is healthy", labels=["server"])
        load = GaugeMetricFamily("kvrelay_router_open_requests", "Requests open on the server", labels=["server"])
        ended = CounterMetricFamily("kvrelay_router_requests", "Attempts that have ended", labels=["server", "outcome"])
        for backend in self._router.backends:
            up.add_metric([backend.url], bool(backend.is_up))
            load.add_metric([backend.url], backend.load)
            for outcome in ("answered", "refused", "failed", "cancelled"):
                ended.add_metric([backend.url, outcome], backend.outcomes[outcome])
        yield from (up, load, ended)
        if disaggregation := self._router.disaggregation:
            handoffs = CounterMetricFamily("kvrelay_router_handoffs", "Hand-offs, by their end", labels=["outcome"])
            for outcome in ("completed", "released", "skipped"):
                handoffs.add_metric([outcome], disaggregation.outcomes[outcome])
            yield handoffs
