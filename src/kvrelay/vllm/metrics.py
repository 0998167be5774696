"""Shows the pool's metrics on vLLM's `/metrics`, and in its log."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from kvrelay.core.stats import METRICS, add_values

_PREFIX = "vllm:kvrelay_"
"""vLLM resets, and its Python API returns, only metrics whose names begin as its own do."""
_NAMES = [name for name in METRICS if name.startswith(("pool_", "quarantined_"))]


@dataclass
class Changes(KVConnectorStats):
    """Gauges too are sent as changes, so that steps and ranks can all be added up."""

    def reset(self) -> None:
        self.data.clear()

    def aggregate(self, other: Self) -> Self:
        add_values(self.data, other.data)
        return self

    def reduce(self) -> dict[str, float]:
        return {name: round(value, 3) for name, value in self.data.items() if name.endswith("_total")}

    def is_empty(self) -> bool:
        return not self.data


class Meter:
    def __init__(self) -> None:
        self._sent: Mapping[str, float] = {}

    def changes(self, values: Mapping[str, float]) -> Changes | None:
        sent, self._sent = self._sent, values
        changes = {name: value - sent.get(name, 0) for name, value in values.items() if value != sent.get(name, 0)}
        return Changes(changes) if changes else None


class Exporter(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._metrics = {name: self._for_each_engine(name) for name in _NAMES}

    def observe(self, transfer_stats_data: dict[str, float], engine_idx: int = 0) -> None:
        for name in transfer_stats_data.keys() & self._metrics.keys():
            self._metrics[name][engine_idx].inc(transfer_stats_data[name])

    def _for_each_engine(self, name: str) -> dict[int, Any]:
        fields = {"name": _PREFIX + name, "documentation": METRICS[name], "labelnames": self._labelnames}
        is_counter = name.endswith("_total")
        metric = self._counter_cls(**fields) if is_counter else self._gauge_cls(**fields, multiprocess_mode="sum")
        return {engine: metric.labels(*labels) for engine, labels in self.per_engine_labelvalues.items()}
