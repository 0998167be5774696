"""All of a server's metrics, as Prometheus scrapes them."""

import asyncio
from collections.abc import Iterator
from functools import partial

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvrelay.core.stats import FAMILIES, METRICS
from kvrelay.frontend.client import EngineClient
from kvrelay.frontend.frontend import Frontend
from kvrelay.pool.config import FolderStoreConfig, PoolConfig
from kvrelay.pool.stores.folder.usage import Usage, read_usage
from kvrelay.server.models import ServedModel
from kvrelay.web.access import RequestCounter

FOLDER_TIMEOUT_S = 1


class ServerMetrics:
    def __init__(self, frontend: Frontend, model: ServedModel, pool: PoolConfig | None) -> None:
        self._folders = FolderCollector(pool)
        self._registry = CollectorRegistry()
        for collector in (EngineCollector(frontend.engine), self._folders, frontend.metrics.registry):
            self._registry.register(collector)
        self.count_http = RequestCounter("kvrelay_http_requests_total", self._registry, model.names)
        frontend.adapters.watch(partial(frontend.metrics.name_models, model.name))
        frontend.adapters.watch(lambda adapters: self.count_http.name_models([model.name, *adapters]))

    async def scrape(self) -> bytes:
        await self._folders.refresh()
        return generate_latest(self._registry)


class EngineCollector(Collector):
    """Reads the figures that came with the engine's latest outputs, so a scrape never waits for a step."""

    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats
        for name, about in METRICS.items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            yield kind(f"kvrelay_{name}", about, value=stats.values.get(name, 0))
        for family in FAMILIES:
            metric = CounterMetricFamily(f"kvrelay_{family.name}", family.about, labels=family.labels)
            for labels in family.series:
                metric.add_metric(labels, stats.values.get(family.key(*labels), 0))
            yield metric
        yield GaugeMetricFamily("kvrelay_pool_degraded", "1 while the pool cannot be used", stats.pool == "degraded")


class FolderCollector(Collector):
    """Reads the folders' own indexes, since other servers fill them too. One that does not answer is left out."""

    def __init__(self, pool: PoolConfig | None) -> None:
        self._shared = isinstance(pool, FolderStoreConfig) and pool.shared
        paths = {"pool": pool.path if isinstance(pool, FolderStoreConfig) else None, "disk": pool and pool.disk_path}
        self._paths = {tier: path for tier, path in paths.items() if path}
        self._reading: asyncio.Future[dict[str, Usage]] | None = None
        self._latest: dict[str, Usage] = {}

    async def refresh(self) -> None:
        """Scrapes share a read that is under way, so none queue behind a disk that hangs."""
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(asyncio.to_thread(self._read))
        done, _ = await asyncio.wait([self._reading], timeout=FOLDER_TIMEOUT_S)
        self._latest = done.pop().result() if done else {}

    def collect(self) -> Iterator[Metric]:
        used = GaugeMetricFamily("kvrelay_pool_used_bytes", "Bytes of pages in the pool's folder", labels=["tier"])
        limit = GaugeMetricFamily("kvrelay_pool_capacity_bytes", "The limit of the pool's folder", labels=["tier"])
        for tier, usage in self._latest.items():
            used.add_metric([tier], usage.used_bytes)
            limit.add_metric([tier], usage.max_bytes)
        yield from (used, limit)

    def _read(self) -> dict[str, Usage]:
        usages = {
            tier: read_usage(path, shared=self._shared, is_lower=tier == "disk") for tier, path in self._paths.items()
        }
        return {tier: usage for tier, usage in usages.items() if usage}
