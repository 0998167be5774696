"""One process's connection to a pool. Each half is built on one, and halves in the same process share theirs."""

import asyncio
import logging
import math
from collections.abc import Callable

from kvrelay.connector import ConnectorContext
from kvrelay.errors import ConfigError
from kvrelay.pool.background import Background
from kvrelay.pool.client import StoreClient
from kvrelay.pool.config import FolderStoreConfig, MooncakeStoreConfig, PoolConfig
from kvrelay.pool.inspection import Deleting
from kvrelay.pool.keys import KeySpace
from kvrelay.pool.load_state import LoadState, Located
from kvrelay.pool.memory import Device, no_pinning
from kvrelay.pool.pins import PINNED_SHARE, Pinning
from kvrelay.pool.stores.base import KEPT_SHARE, FindMapped, Store
from kvrelay.pool.stores.folder import FolderStore
from kvrelay.pool.stores.folder.admin import FolderAdmin
from kvrelay.pool.stores.folder.files import slot_bytes
from kvrelay.pool.stores.mooncake.client_config import ClientConfig, render, wait_for_master
from kvrelay.pool.stores.mooncake.library import import_store
from kvrelay.pool.stores.mooncake.manifest import Manifest
from kvrelay.pool.stores.mooncake.member import Member
from kvrelay.pool.stores.mooncake.pins import LeasedPins
from kvrelay.pool.stores.mooncake.store import MooncakeStore
from kvrelay.pool.stores.resharded import ReshardedStore
from kvrelay.pool.stores.two_level import TwoLevelStore
from kvrelay.system.sizes import format_size

log = logging.getLogger(__name__)

_CLOSE_SECONDS = 2.0
_BORROWERS = 4
"""A server that lends nothing counts as one of this many that share the master's segment."""
_RENEWAL_SLICES = 8
_SLOW_INDEX_SECONDS = 0.5
"""An index this late is in trouble, though its breaker may not have tripped yet."""


class Connection:
    def __init__(
        self,
        context: ConnectorContext,
        config: PoolConfig,
        store: Store,
        background: Background | None = None,
        *,
        in_place: bool = False,
        reshards: bool = False,
    ) -> None:
        """With `in_place` the store reads and writes KV pages themselves, and not staged copies.

        With `reshards` it also serves the pages that were stored at other tensor-parallel sizes.
        """
        self.context, self.config, self.in_place = context, config, in_place
        self.background = background or Background(demotes=not config.wait_for_pool)
        self.keys = KeySpace(
            context, config.namespace, config.model_key, names_tenants=isinstance(config, MooncakeStoreConfig)
        )
        self.store = ReshardedStore(store, self.keys, context.spec.head_bytes) if reshards else store
        self.client = StoreClient(self.store, self.background, context.spec.page_bytes, config.load_timeout_ms / 1000)
        self.slow_index_seconds = math.inf if config.wait_for_pool else _SLOW_INDEX_SECONDS
        self.renewal_slices = 1 if isinstance(config, FolderStoreConfig) else _RENEWAL_SLICES
        """The calls in which a prefix is used again. Only a folder keeps the order of the keys within a call."""
        self.loads: dict[int, LoadState] = {}
        """Those under way in this process, by reservation. Only they can hand blocks over to the model."""
        self.find_mapped: FindMapped | None = None
        """Of a store whose pages this process may be able to read in place."""
        self.loads_by_layer = False
        """Whether the worker in this process can copy a load while the model computes on it."""
        self.located: dict[int, Located] = {}
        """By request, from the half that decides to the worker in this process, for a load that is about to begin."""
        self.description = ""
        self.evictions: Callable[[], dict[str, int]] = dict
        """The pages that this process has evicted, by tier. In Mooncake it is the master that evicts."""
        self.levels: list[Deleting] = []
        self.pins: Pinning | None = None
        self.pin_quota: Callable[[], int] = int
        """In bytes."""
        self.host: str | None = None
        """Our address, as a Mooncake pool knows it."""
        self.background.start(self.client.watch())
        if config.stats_interval:
            self.background.start(self._log_counters(config.stats_interval))

    @property
    def is_healthy(self) -> bool:
        return self.client.breakers.all_closed and self.client.index_lag < self.slow_index_seconds

    def close(self) -> None:
        is_quiet = self.background.wait(self.background.start(self._fall_quiet()))
        self.background.stop()
        self.store.close(in_use=not is_quiet)

    async def _fall_quiet(self) -> bool:
        """Whether the store is answering, and no call is left in it."""
        was_up = self.client.close()
        deadline = self.client.now() + _CLOSE_SECONDS
        while was_up and self.client.calls_in_progress and self.client.now() < deadline:
            await asyncio.sleep(0.01)
        return was_up and not self.client.calls_in_progress

    async def _log_counters(self, interval: float) -> None:
        while True:
            await asyncio.sleep(interval)
            log.info("pool: %s", self.client.counters.summary())


def connect(
    config: FolderStoreConfig | MooncakeStoreConfig, context: ConnectorContext, device: Device | None = None
) -> Connection:
    """A process that only decides has no `device`. It lends no memory, and maps none."""
    if isinstance(config, FolderStoreConfig):
        return _connect_folder(config, context, device)
    return _connect_mooncake(config, context, device)


def _connect_folder(config: FolderStoreConfig, context: ConnectorContext, device: Device | None) -> Connection:
    max_bytes, pinner = _limit(config, "max_size", context, device), device.pinner if device and config.loads else None
    disk = _open_disk(config, context, device, shared=config.shared)
    store = FolderStore(config.path, max_bytes, shared=config.shared, pinner=pinner)
    connection = Connection(context, config, TwoLevelStore(store, disk) if disk else store, reshards=True)
    connection.description = f"folder {config.path} of up to {_capacity(store.max_bytes, context)}, role {config.role}"
    connection.description += _describe_disk(config, disk, context)
    connection.find_mapped = store.find_mapped if store.is_mapped else None
    connection.evictions = lambda: _evictions(pool=store, disk=disk)
    connection.pins = admin = FolderAdmin(config.path, shared=config.shared)
    connection.levels = [admin, *_disk_level(config, shared=config.shared)]
    connection.pin_quota = lambda: int(store.max_bytes * PINNED_SHARE)
    return connection


def _disk_level(config: PoolConfig, *, shared: bool = False) -> list[Deleting]:
    return [FolderAdmin(config.disk_path, shared=shared)] if config.disk_path else []


def _open_disk(
    config: PoolConfig, context: ConnectorContext, device: Device | None, *, shared: bool = False
) -> FolderStore | None:
    if config.disk_path is None or config.role == "capacity":
        return None
    return FolderStore(config.disk_path, _limit(config, "disk_max_size", context, device), shared=shared, is_lower=True)


def _limit(config: PoolConfig, setting: str, context: ConnectorContext, device: Device | None) -> int | None:
    """Only a process that saves has a say in a folder's size."""
    size, slot = getattr(config, setting), slot_bytes(context.spec.page_bytes)
    if size != "auto" and size < slot:
        raise ConfigError(f"{setting} of {format_size(size)} is less than one page, of {format_size(slot)}")
    return size if size != "auto" and config.saves and device else None


def _describe_disk(config: PoolConfig, disk: FolderStore | None, context: ConnectorContext) -> str:
    return f", over {config.disk_path} of up to {_capacity(disk.max_bytes, context)}" if disk else ""


def _capacity(size: int, context: ConnectorContext) -> str:
    spec = context.spec
    pages = size // slot_bytes(spec.page_bytes) // context.num_shards
    return f"{format_size(size)} ({spec.tokens_in(pages):,} tokens)"


def _connect_mooncake(config: MooncakeStoreConfig, context: ConnectorContext, device: Device | None) -> Connection:
    import_store()  # a missing library should be named now, not after the wait
    manifest = wait_for_master(config)
    client, in_place = render(config, manifest), not config.stage_through_host
    config = config.model_copy(update={"namespace": config.namespace or manifest.namespace})
    if device is None:
        client = client.model_copy(update={"global_segment_size": 0})
        config = config.model_copy(update={"direct_reads": False, "run_dir": None})
    writes_to_gpu = in_place and device is not None and not device.is_host
    if writes_to_gpu and client.protocol != "rdma":
        raise ConfigError("stage_through_host: false needs protocol rdma on a GPU, as TCP cannot reach its memory")
    if writes_to_gpu and config.disk_path:
        raise ConfigError("disk_path needs stage_through_host on a GPU, as a file cannot be read into its memory")
    disk = _open_disk(config, context, device)
    member = Member(client)
    if config.run_dir:
        metrics = {"metrics_host": manifest.metrics_host, "metrics_port": manifest.metrics_port}
        member.keep_record(config.run_dir, role=config.role, page_bytes=context.spec.page_bytes, **metrics)
    own_bytes = _own_bytes(client, manifest, context)
    has_groups = len(context.spec.groups) * context.num_shards > 1
    pinner, kept = device.pinner if device else no_pinning, _max_kept_pages(config, own_bytes, context)
    memory = MooncakeStore(member, config, manifest, pinner, has_groups=has_groups, max_kept_pages=kept)
    store: Store = TwoLevelStore(memory, disk) if disk else memory
    # The host puts resharded pages together, and cannot write to the device.
    connection = Connection(context, config, store, in_place=in_place, reshards=not writes_to_gpu)
    connection.host = client.host
    connection.find_mapped = memory.find_mapped if config.direct_reads else None
    connection.description = (
        f"Mooncake at {client.master_server_address} over {client.protocol}, role {config.role}, "
        f"lending {format_size(client.global_segment_size)}{_describe_disk(config, disk, context)}"
    )
    connection.evictions = lambda: _evictions(disk=disk)
    connection.levels = [memory, *_disk_level(config)]
    connection.pins = LeasedPins(connection.store, memory.leases, context.spec.page_bytes)
    connection.pin_quota = lambda: int(own_bytes * PINNED_SHARE) // config.replica_num
    return connection


def _evictions(**folders: FolderStore | None) -> dict[str, int]:
    return {tier: folder.num_evicted for tier, folder in folders.items() if folder}


def _own_bytes(client: ClientConfig, manifest: Manifest, context: ConnectorContext) -> int:
    """Servers do not know what the others keep, so each keeps a share of what it lends. Rank 0 keeps for all ranks."""
    return client.global_segment_size * context.tensor_parallel_size or manifest.master_segment_bytes // _BORROWERS


def _max_kept_pages(config: MooncakeStoreConfig, own_bytes: int, context: ConnectorContext) -> int:
    size = int(own_bytes * KEPT_SHARE) if config.max_kept_size == "auto" else config.max_kept_size
    return size // (context.spec.page_bytes * config.replica_num)
