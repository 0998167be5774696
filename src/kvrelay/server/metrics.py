"""The engine's figures, for Prometheus."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvrelay.core.stats import METRICS
from kvrelay.frontend.client import EngineClient


class EngineCollector(Collector):
    """Reads the figures that came with the engine's latest outputs, so a scrape never waits for a step."""

    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        values = self._engine.metrics()
        for name, description in METRICS.items():
            family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            yield family(f"kvrelay_{name}", description, value=values[name])
