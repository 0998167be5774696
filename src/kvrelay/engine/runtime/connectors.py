"""Builds the connector, the tiers and the hand-off worker that the settings ask for."""

import importlib
import logging
from dataclasses import dataclass, replace

from kvrelay.config.settings import CacheTransceiverConfig, Settings
from kvrelay.connector import (
    CacheSpec,
    ConnectorContext,
    KvCacheConnectorScheduler,
    KvCacheConnectorWorker,
    KvCacheLayout,
)
from kvrelay.core.hashing import digest
from kvrelay.core.tickets import Endpoint, Signer, TicketIssuer
from kvrelay.engine.executor.memory import KvMemory
from kvrelay.engine.handoff.mooncake import MooncakeTransport
from kvrelay.engine.handoff.orders import TakesHandoffs, Tickets
from kvrelay.engine.handoff.worker import HandoffWorker
from kvrelay.engine.parallel.collectives import TorchGroup
from kvrelay.engine.parallel.tensor_parallel import Followers
from kvrelay.engine.scheduler.connector import Connector, join
from kvrelay.errors import ConfigError
from kvrelay.pool import connection
from kvrelay.pool.background import Background
from kvrelay.pool.config import KvConnectorConfig
from kvrelay.pool.keys import KeySpace
from kvrelay.pool.layerwise import plan_stages
from kvrelay.pool.memory import Device
from kvrelay.pool.scheduler import PoolScheduler
from kvrelay.pool.steering import PoolSteering
from kvrelay.pool.tiers import open_tiers
from kvrelay.pool.transfer.devices import pool_device
from kvrelay.pool.worker import PoolWorker

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class ConnectorSetup:
    connector: Connector
    description: str
    keys: KeySpace | None = None
    host: str | None = None
    """Our address, as a Mooncake pool knows it."""


@dataclass(frozen=True, slots=True)
class Workers:
    """All that moves one rank's pages."""

    connector: Connector | None = None
    """To a pool, or to the tiers."""
    capacity: KvCacheConnectorWorker | None = None
    """It only lends memory to a pool."""
    handoff: TakesHandoffs | None = None
    tickets: Tickets | None = None

    def in_order(self) -> list[KvCacheConnectorWorker]:
        return [worker for worker in (self.connector and self.connector.worker, self.capacity, self.handoff) if worker]

    def on_all_ranks(self, followers: Followers) -> "Workers":
        """For rank 0. Each stands for its like on the other ranks, which number theirs by `in_order`."""
        connector = self.connector and followers.spread(self.connector)
        capacity = self.capacity and followers.beside(self.capacity)
        return Workers(connector, capacity, self.handoff and followers.beside(self.handoff), self.tickets)


def connect(config: KvConnectorConfig, context: ConnectorContext, memory: KvMemory) -> ConnectorSetup:
    if config.store is None:
        connector = replace(_import_connector(config, context), vet=memory.finite)
        return ConnectorSetup(connector, f"connector {config.connector_module}")
    device = pool_device(memory.pages.device)
    pool = connection.connect(config.store, context, device)
    halves = PoolScheduler(pool, locates=True), PoolWorker(pool, device)
    connector = replace(join(*halves), steering=PoolSteering(pool))
    return ConnectorSetup(connector, pool.description, pool.keys, pool.host)


def load_stages(settings: Settings, spec: CacheSpec, device: Device) -> tuple[int, ...]:
    """Those of layer-wise loads, or nothing if this server is to make none."""
    store = settings.kv_connector_config.store if settings.kv_connector_config else None
    if not (store and store.loads and store.layerwise_load) or settings.tensor_parallel_size > 1:
        return ()
    if store.layerwise_load != "auto":
        return plan_stages(spec)
    return plan_stages(spec, device.least_piece_bytes) if device.least_piece_bytes else ()


def start_workers(
    settings: Settings,
    context: ConnectorContext,
    layout: KvCacheLayout,
    pool: ConnectorSetup | None,
    signer: Signer | None,
    ranks: TorchGroup | None,
) -> Workers:
    cache, device = settings.kv_cache_config, pool_device(layout.region.tensor.device)
    capacity = pool.connector.worker if pool and pool.connector.worker.capacity_only else None
    connector = pool.connector if pool and not capacity else None
    if cache.has_tiers:
        private = ConnectorContext(context.spec, "private", wake=context.wake)
        scheduler, worker, steering = open_tiers(
            private, device, cache.host_cache_size, cache.disk_cache_size, cache.disk_cache_path
        )
        connector = replace(join(scheduler, worker), steering=steering)
    if connector:
        connector.worker.register_kv_cache_layout(layout)
    if not (signer and (config := settings.cache_transceiver_config)):
        return Workers(connector, capacity)
    handoff = _connect_handoffs(config, signer, context, device, pool)
    handoff.register_kv_cache_layout(layout)
    senders = ranks.all_gather_object(handoff.endpoint, Endpoint) if ranks else [handoff.endpoint]
    return Workers(connector, capacity, handoff, TicketIssuer(signer, senders, config.kv_transfer_timeout_ms / 1000))


def _connect_handoffs(
    config: CacheTransceiverConfig,
    signer: Signer,
    context: ConnectorContext,
    device: Device,
    pool: ConnectorSetup | None,
) -> HandoffWorker:
    host = config.local_hostname or (pool and pool.host) or "127.0.0.1"
    transport, timeout = MooncakeTransport(config, host, signer), config.kv_transfer_timeout_ms / 1000
    if context.rank == 0:
        signer.warn_if_weak()
        log.info("hand-offs are offered at %s", host)
    return HandoffWorker(context, timeout, signer, transport, device, Background(), pool.keys if pool else None)


def _import_connector(config: KvConnectorConfig, context: ConnectorContext) -> Connector:
    try:
        module = importlib.import_module(str(config.connector_module))
    except ImportError as error:
        raise ConfigError(f"cannot import connector_module {config.connector_module!r}: {error}") from None
    if context.tensor_parallel_size > 1:  # so that even a connector that knows nothing of ranks keeps them apart
        heads = f"{context.heads.start}:{context.heads.stop}"
        copy = context.rank if context.num_copies > 1 else None
        own = digest(model=context.model_fingerprint, heads=heads, copy=copy)
        context = replace(context, model_fingerprint=own.hex())
    halves = []
    for name, base in (
        (config.connector_scheduler_class, KvCacheConnectorScheduler),
        (config.connector_worker_class, KvCacheConnectorWorker),
    ):
        half = getattr(module, str(name), None)
        if not (isinstance(half, type) and issubclass(half, base)):
            raise ConfigError(f"{config.connector_module} has no subclass of {base.__name__} named {name!r}")
        halves.append(half(context))
    scheduler, worker = halves
    assert isinstance(scheduler, KvCacheConnectorScheduler) and isinstance(worker, KvCacheConnectorWorker)
    return join(scheduler, worker)
