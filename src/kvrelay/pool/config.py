"""Settings of the connector, and of the two stores that the pool connector runs on."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from kvrelay.system.section import AnyCase, Section, SizeOrAuto, UserPath

Role = Annotated[Literal["both", "producer", "consumer", "capacity"], AnyCase]
Protocol = Annotated[Literal["tcp", "rdma"], AnyCase]


class PoolConfig(Section):
    """What is the same on every store."""

    role: Role = "both"
    namespace: str | None = None
    model_key: str | None = None
    transfer_batch_size: Annotated[int, Field(ge=1, le=1024)] = 64
    staging_buffer_bytes: SizeOrAuto = "auto"
    async_load: bool = True
    async_load_workers: Annotated[int, Field(ge=1, le=16)] = 2
    layerwise_load: bool | Literal["auto"] = "auto"
    load_timeout_ms: PositiveInt = 2000
    wait_for_pool: bool = False
    """Never compute or shed a page because that is sooner. Only `load_timeout_ms` ends a wait."""
    stats_interval: PositiveFloat | None = None
    disk_path: UserPath | None = None
    disk_max_size: SizeOrAuto = "auto"

    @model_validator(mode="after")
    def _has_a_disk_to_size(self) -> Self:
        if self.disk_path is None and self.disk_max_size != "auto":
            raise ValueError("disk_max_size needs disk_path")
        return self

    @property
    def loads(self) -> bool:
        return self.role in ("both", "consumer")

    @property
    def saves(self) -> bool:
        return self.role in ("both", "producer")


class FolderStoreConfig(PoolConfig):
    path: UserPath
    max_size: SizeOrAuto = "auto"
    shared: bool = False

    @model_validator(mode="after")
    def _has_no_memory_to_lend(self) -> Self:
        if self.role == "capacity":
            raise ValueError("role 'capacity' lends memory to a Mooncake pool; a folder takes none")
        if self.disk_path and self.disk_path.resolve() == self.path.resolve():
            raise ValueError("disk_path is the pool's own folder; name another, on a disk")
        return self


class MooncakeStoreConfig(PoolConfig):
    pool: str | None = None
    segment_size: SizeOrAuto = "auto"
    stage_through_host: bool = True
    direct_reads: bool = True
    soft_pin_ttl_ms: Annotated[int, Field(ge=1, le=86_400_000)] | None = None  # the master refuses more than a day
    max_kept_size: SizeOrAuto = "auto"
    group_blocks: bool = True
    replica_num: Annotated[int, Field(ge=1, le=8)] = 1
    protocol: Protocol | None = None
    device_name: str | None = None
    local_hostname: str | None = None
    run_dir: UserPath | None = None
    master_timeout: PositiveFloat = 60


class KvConnectorConfig(Section):
    """One of: a Mooncake pool, a folder pool, or somebody else's connector."""

    connector: Annotated[Literal["mooncake-store", "folder-store"] | None, AnyCase] = None
    mooncake_store: MooncakeStoreConfig | None = None
    folder_store: FolderStoreConfig | None = None
    connector_module: str | None = None
    connector_scheduler_class: str | None = None
    connector_worker_class: str | None = None
    connector_options: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _names_one_connector(self) -> Self:
        classes = (self.connector_module, self.connector_scheduler_class, self.connector_worker_class)
        asked = {
            "mooncake-store": self.connector == "mooncake-store" or self.mooncake_store is not None,
            "folder-store": self.connector == "folder-store" or self.folder_store is not None,
            "connector_module": any(classes) or bool(self.connector_options),
        }
        if sum(asked.values()) != 1:
            found = " and ".join(name for name, is_asked in asked.items() if is_asked) or "none"
            raise ValueError(f"choose exactly one of {', '.join(asked)}; found {found}")
        if asked["connector_module"] and not all(classes):
            raise ValueError("connector_module, connector_scheduler_class and connector_worker_class go together")
        if asked["folder-store"] and self.folder_store is None:
            raise ValueError("folder-store needs folder_store.path")
        return self

    @property
    def store(self) -> FolderStoreConfig | MooncakeStoreConfig | None:
        """The pool's settings, or None for somebody else's connector."""
        if self.connector_module:
            return None
        # With no section at all, MOONCAKE_CONFIG_PATH says where the master is.
        return self.folder_store or self.mooncake_store or MooncakeStoreConfig()
