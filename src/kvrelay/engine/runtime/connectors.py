"""Builds the connector that the settings ask for."""

import importlib
import logging
from dataclasses import dataclass, replace

import torch

from kvrelay.config.settings import CacheTransceiverConfig, KvCacheConfig
from kvrelay.connector import ConnectorContext, KvCacheConnectorScheduler, KvCacheConnectorWorker
from kvrelay.core.hashing import digest
from kvrelay.core.tickets import Signer
from kvrelay.engine.handoff.mooncake import MooncakeTransport
from kvrelay.engine.handoff.worker import HandoffWorker
from kvrelay.engine.scheduler.connector import Connector, join
from kvrelay.errors import ConfigError
from kvrelay.pool import connection
from kvrelay.pool.background import Background
from kvrelay.pool.config import KvConnectorConfig
from kvrelay.pool.keys import KeySpace
from kvrelay.pool.scheduler import PoolScheduler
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


def connect(config: KvConnectorConfig, context: ConnectorContext, device: torch.device) -> ConnectorSetup:
    if config.store is None:
        return _import_connector(config, context)
    pool = connection.connect(config.store, context, pool_device(device))
    connector = join(PoolScheduler(pool), PoolWorker(pool, pool_device(device)))
    return ConnectorSetup(connector, pool.description, pool.keys, pool.host)


def connect_tiers(config: KvCacheConfig, context: ConnectorContext, device: torch.device) -> Connector:
    sizes = (config.host_cache_size, config.disk_cache_size)
    return join(*open_tiers(context, pool_device(device), *sizes, config.disk_cache_path))


def connect_handoffs(
    config: CacheTransceiverConfig,
    signer: Signer,
    context: ConnectorContext,
    device: torch.device,
    pool: ConnectorSetup | None,
) -> HandoffWorker:
    host = config.local_hostname or (pool and pool.host) or "127.0.0.1"
    transport, timeout = MooncakeTransport(config, host, signer), config.kv_transfer_timeout_ms / 1000
    if context.rank == 0:
        signer.warn_if_weak()
        log.info("hand-offs are offered at %s", host)
    return HandoffWorker(
        context, timeout, signer, transport, pool_device(device), Background(), pool.keys if pool else None
    )


def _import_connector(config: KvConnectorConfig, context: ConnectorContext) -> ConnectorSetup:
    try:
        module = importlib.import_module(str(config.connector_module))
    except ImportError as error:
        raise ConfigError(f"cannot import connector_module {config.connector_module!r}: {error}") from None
    if context.tensor_parallel_size > 1:  # so that even a connector that knows nothing of ranks keeps them apart
        own = digest(model=context.model_fingerprint, heads=f"{context.heads.start}:{context.heads.stop}")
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
    return ConnectorSetup(join(scheduler, worker), f"connector {config.connector_module}")
