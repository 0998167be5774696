"""The host and disk tiers are a private pool, which is given pages when they are evicted and not when computed."""

from pathlib import Path

from kvrelay.connector import ConnectorContext
from kvrelay.errors import ConfigError
from kvrelay.pool.config import PoolConfig
from kvrelay.pool.connection import Connection
from kvrelay.pool.memory import Device
from kvrelay.pool.scheduler import PoolScheduler
from kvrelay.pool.steering import PoolSteering
from kvrelay.pool.stores.tiers import TierStore
from kvrelay.pool.worker import PoolWorker
from kvrelay.system.memory import available_memory
from kvrelay.system.sizes import format_size

_METRICS = ("saves_pending", "pages_saved_total", "pages_loaded_total")


class TierScheduler(PoolScheduler):
    def __init__(self, connection: Connection, store: TierStore) -> None:
        super().__init__(connection)
        self.save_when, self._store = "evicted", store

    def reset_cache(self) -> None:
        self._store.clear()


class TierWorker(PoolWorker):
    def stats(self) -> dict[str, float]:
        values = super().stats()
        return {f"tier_{name}": values.get(f"pool_{name}", 0) for name in _METRICS} | self._evictions()


def open_tiers(
    context: ConnectorContext, device: Device, host_bytes: int, disk_bytes: int, disk_path: Path | None
) -> tuple[TierScheduler, TierWorker, PoolSteering]:
    page_bytes = context.spec.page_bytes
    if host_bytes > (free := available_memory()):
        raise ConfigError(f"host_cache_size is {format_size(host_bytes)}, but {format_size(free)} is free")
    for name, size in (("host_cache_size", host_bytes), ("disk_cache_size", disk_bytes)):
        if 0 < size < page_bytes:
            raise ConfigError(f"{name} of {format_size(size)} is less than one page, of {format_size(page_bytes)}")
    store = TierStore(page_bytes, host_bytes, disk_bytes, disk_path, device.pinner)
    # Here waiting saves a recompute for certain, so only a disk that has stalled is given up on.
    connection = Connection(context, PoolConfig(wait_for_pool=True), store)
    connection.evictions, connection.levels = store.evictions.copy, [store]
    return TierScheduler(connection, store), TierWorker(connection, device), PoolSteering(connection)
