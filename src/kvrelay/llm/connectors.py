"""Builds the connector that the settings ask for."""

import importlib
import logging
from dataclasses import dataclass, replace

import torch

from kvrelay.config.connector import FolderStoreConfig, KvConnectorConfig, MooncakeStoreConfig, PoolConfig
from kvrelay.config.memory import available_memory
from kvrelay.config.settings import CacheTransceiverConfig, KvCacheConfig
from kvrelay.config.sizes import format_size
from kvrelay.connector import ConnectorContext, KvCacheConnectorScheduler, KvCacheConnectorWorker
from kvrelay.connector.protocol import Connector, join
from kvrelay.core.hashing import digest
from kvrelay.errors import ConfigError
from kvrelay.handoff.courier import Courier
from kvrelay.handoff.mooncake_wire import MooncakeWire
from kvrelay.handoff.tickets import Signer
from kvrelay.pool.background import Background
from kvrelay.pool.connector import PoolScheduler, PoolWorker
from kvrelay.pool.keys import KeySpace
from kvrelay.pool.mooncake.client_config import render, wait_for_master
from kvrelay.pool.mooncake.library import import_store
from kvrelay.pool.mooncake.member import Member
from kvrelay.pool.stores.folder import FolderStore
from kvrelay.pool.stores.mooncake import MooncakeStore
from kvrelay.pool.stores.protocol import Store
from kvrelay.pool.stores.resharded import ReshardedStore
from kvrelay.pool.tier_connector import TierScheduler, TierWorker
from kvrelay.transfer.devices import pool_device

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Joined:
    connector: Connector
    description: str
    keys: KeySpace | None = None
    host: str | None = None
    """Our address, as a Mooncake pool knows it."""


def connect(config: KvConnectorConfig, context: ConnectorContext, device: torch.device) -> Joined:
    store = config.store
    if isinstance(store, FolderStoreConfig):
        return _join_folder(store, context, device)
    if isinstance(store, MooncakeStoreConfig):
        return _join_mooncake(store, context, device)
    return _import_connector(config, context)


def connect_tiers(config: KvCacheConfig, context: ConnectorContext, device: torch.device) -> Connector:
    if config.host_cache_size > (free := available_memory()):
        raise ConfigError(f"host_cache_size is {format_size(config.host_cache_size)}, but {format_size(free)} is free")
    worker = TierWorker(context, config, pool_device(device))
    return join(TierScheduler(context, worker), worker)


def connect_courier(
    config: CacheTransceiverConfig, signer: Signer, context: ConnectorContext, device: torch.device, pool: Joined | None
) -> Courier:
    host = config.local_hostname or (pool and pool.host) or "127.0.0.1"
    wire, timeout = MooncakeWire(config, host, signer), config.kv_transfer_timeout_ms / 1000
    if context.rank == 0:
        signer.warn_if_weak()
        log.info("hand-offs are offered at %s", host)
    return Courier(context, timeout, signer, wire, pool_device(device), Background(), pool.keys if pool else None)


def _pool(
    context: ConnectorContext, config: PoolConfig, store: Store, device: torch.device, *, in_place: bool = False
) -> tuple[Connector, KeySpace]:
    keys = KeySpace(context, config.namespace, config.model_key)
    if not (in_place and device.type == "cuda"):  # the host puts such pages together, and cannot write to the device
        store = ReshardedStore(store, keys, context.spec.head_bytes)
    worker = PoolWorker(context, config, store, pool_device(device), Background(), in_place=in_place)
    return join(PoolScheduler(context, worker), worker), keys


def _join_folder(config: FolderStoreConfig, context: ConnectorContext, device: torch.device) -> Joined:
    max_bytes, page_bytes = None if config.max_size == "auto" else config.max_size, context.spec.page_bytes
    if max_bytes is not None and max_bytes < page_bytes:
        raise ConfigError(f"max_size of {format_size(max_bytes)} is less than one page, of {format_size(page_bytes)}")
    store = FolderStore(config.path, max_bytes if config.saves else None, shared=config.shared)
    connector, keys = _pool(context, config, store, device)
    description = f"folder {config.path} of up to {format_size(store.max_bytes)}, role {config.role}"
    return Joined(connector, description, keys)


def _join_mooncake(config: MooncakeStoreConfig, context: ConnectorContext, device: torch.device) -> Joined:
    import_store()  # a missing library should be named now, not after the wait
    manifest = wait_for_master(config)
    client = render(config, manifest)
    if not config.stage_through_host and device.type == "cuda" and client.protocol != "rdma":
        raise ConfigError("stage_through_host: false needs protocol rdma on a GPU, as TCP cannot reach its memory")
    config = config.model_copy(update={"namespace": config.namespace or manifest.namespace})
    member = Member(client)
    if config.run_dir:
        metrics = {"metrics_host": manifest.metrics_host, "metrics_port": manifest.metrics_port}
        member.keep_record(config.run_dir, role=config.role, page_bytes=context.spec.page_bytes, **metrics)
    has_groups = len(context.spec.groups) * context.tensor_parallel_size > 1
    store = MooncakeStore(member, config, manifest, pool_device(device).pinner, has_groups=has_groups)
    connector, keys = _pool(context, config, store, device, in_place=not config.stage_through_host)
    description = (
        f"Mooncake at {client.master_server_address} over {client.protocol}, role {config.role}, "
        f"lending {format_size(client.global_segment_size)}"
    )
    return Joined(connector, description, keys, client.host)


def _import_connector(config: KvConnectorConfig, context: ConnectorContext) -> Joined:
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
    return Joined(join(scheduler, worker), f"connector {config.connector_module}")
