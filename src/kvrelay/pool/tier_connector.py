"""The host and disk tiers are a private pool, which is given pages when they are evicted and not when computed."""

import math

from kvrelay.config.connector import PoolConfig
from kvrelay.config.settings import KvCacheConfig
from kvrelay.config.sizes import format_size
from kvrelay.connector import ConnectorContext
from kvrelay.errors import ConfigError
from kvrelay.pool.background import Background
from kvrelay.pool.connector import Device, PoolScheduler, PoolWorker
from kvrelay.pool.stores.tiers import TierStore

_METRICS = ("saves_pending", "pages_saved_total", "pages_loaded_total")


class TierWorker(PoolWorker):
    shed_after_seconds = own_write_seconds = 2.0
    """Here waiting saves a recompute for certain, so only a disk that has stalled is given up on."""

    def __init__(self, context: ConnectorContext, config: KvCacheConfig, device: Device) -> None:
        page_bytes = context.spec.page_bytes
        for name, size in (("host_cache_size", config.host_cache_size), ("disk_cache_size", config.disk_cache_size)):
            if 0 < size < page_bytes:
                raise ConfigError(f"{name} of {format_size(size)} is less than one page, of {format_size(page_bytes)}")
        sizes = (config.host_cache_size, config.disk_cache_size)
        self.tiers = TierStore(page_bytes, *sizes, config.disk_cache_path, device.pinner)
        super().__init__(context, PoolConfig(), self.tiers, device, Background())

    def stats(self) -> dict[str, float]:
        figures = super().stats()
        return {f"tier_{name}": figures.get(f"pool_{name}", 0) for name in _METRICS}


class TierScheduler(PoolScheduler):
    slow_lookup_seconds = math.inf

    def __init__(self, context: ConnectorContext, worker: TierWorker) -> None:
        super().__init__(context, worker)
        self.save_when = "evicted"
        self._tiers = worker.tiers

    def reset_cache(self) -> None:
        self._tiers.clear()
