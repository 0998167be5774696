"""The servers that a benchmark measures, whether running or started here, and the conditions that it reports."""

import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from kvrelay.bench.client import ServerClient
from kvrelay.bench.cluster import Cluster, Server
from kvrelay.bench.model_shape import ModelShape
from kvrelay.bench.prompts import Prompts
from kvrelay.checkpoint.files import resolve_model
from kvrelay.config.load import load_settings
from kvrelay.config.settings import Settings
from kvrelay.core.layout import STATES_HELD
from kvrelay.errors import ConfigError
from kvrelay.system.memory import available_memory
from kvrelay.system.sizes import MIB, format_size, parse_size

if TYPE_CHECKING:
    from kvrelay.bench.hardware import ComputeFloors

MAX_POOL_SHARE = 0.6
"""Of the free memory, for a pool whose size was not given."""
_SNAPSHOTS_A_REQUEST = 2
"""At the ends of its prompt and of its reply."""


@dataclass(frozen=True, slots=True, kw_only=True)
class TargetOptions:
    model: str
    config: Path | None
    overrides: dict[str, Any]
    """Settings that beat those in `config`."""
    urls: list[str]
    """Running servers, or none to start them here."""
    store: str
    segment_size: str | None
    cache_tokens: int | None
    direct_reads: bool
    seed: int


@dataclass(frozen=True, slots=True)
class ServerPlan:
    name: str
    pooled: bool = True
    lends: bool = True
    reuse_policy: str | None = None
    sections: Mapping[str, object] = field(default_factory=dict)
    """Whole sections of the settings, which replace those of the file."""


WRITER_AND_READER = (ServerPlan("server A"), ServerPlan("server B", lends=False))
"""The second lends nothing, so that every page it reads lies in another process's memory."""


def pooled_servers(count: int) -> list[ServerPlan]:
    return [ServerPlan(f"server {number + 1}") for number in range(count)]


class Target:
    def __init__(
        self, options: TargetOptions, *, cache_tokens: int, pool_tokens: int | None, streams: int = 1, requests: int = 0
    ) -> None:
        """The sizes are what the workload's KV needs, or None for no pool. Those in the options beat them.

        A hybrid model also needs room for the state of `streams` that run at once, and for the snapshots of `requests`.
        """
        if not (options.direct_reads or options.urls or options.store == "mooncake"):
            raise ConfigError("--no-direct-reads needs --store mooncake")
        self.options = options
        self.settings = load_settings(options.model, options.config, **options.overrides)
        counts_state = not options.urls and (streams > 1 or requests)
        state_tokens = self._shape().snapshot_tokens if counts_state else 0
        cache_tokens += (streams - 1) * STATES_HELD * state_tokens  # the server adds room for one
        self._cache_tokens = options.cache_tokens or self.settings.kv_cache_config.max_tokens or cache_tokens
        self._pool_bytes = 0
        if pool_tokens is not None and not options.urls:
            self._pool_bytes = self._size_pool(pool_tokens + requests * _SNAPSHOTS_A_REQUEST * state_tokens)

    @property
    def pool_description(self) -> str:
        reads = "" if self.options.direct_reads else ", no direct reads"
        return " and ".join(self.options.urls) or f"{self.options.store} pool of {format_size(self._pool_bytes)}{reads}"

    @contextmanager
    def servers(self, plans: Sequence[ServerPlan]) -> Iterator[list[ServerClient]]:
        """The running servers if there are any, else one for each plan, all started at once."""
        if self.options.urls:
            yield [ServerClient(url) for url in self.options.urls]
            return
        with self.start(plans) as (_, servers):
            yield [server.client for server in servers]

    @contextmanager
    def start(self, plans: Sequence[ServerPlan]) -> Iterator[tuple[Cluster, list[Server]]]:
        with self.launcher(plans) as (cluster, launch):
            yield cluster, launch()

    @contextmanager
    def launcher(self, plans: Sequence[ServerPlan]) -> Iterator[tuple[Cluster, Callable[[], list[Server]]]]:
        """Each call of the function starts new servers, on the same pool."""
        # One download, not several.
        resolve_model(self.options.model, self.settings.revision, weights=self.settings.load_format != "dummy")
        with Cluster({"KVRELAY_HANDOFF_SECRET": secrets.token_hex()}) as cluster:
            pool = cluster.start_pool(self.options.store, self._pool_bytes) if any(p.pooled for p in plans) else {}
            num_lenders = sum(plan.pooled and plan.lends for plan in plans)

            def launch() -> list[Server]:
                started = [cluster.serve(plan.name, self.settings_for(plan, pool, num_lenders)) for plan in plans]
                return [server.wait_ready() for server in started]

            yield cluster, launch

    def prompts(self, server: ServerClient) -> Prompts:
        vocab_size = server.engine.get("vocab_size") or ModelShape.read(self.options.model, "auto").vocab_size
        return Prompts(vocab_size, self.options.seed)

    def _shape(self) -> ModelShape:
        return ModelShape.read(self.options.model, self.settings.dtype, self.settings.kv_cache_config.dtype)

    def _size_pool(self, tokens: int) -> int:
        if self.options.segment_size is None:
            wanted = self._shape().pool_bytes(tokens)
            return min(wanted, int(available_memory() * MAX_POOL_SHARE) // MIB * MIB)
        try:
            return parse_size(self.options.segment_size)
        except ValueError as error:
            raise ConfigError(f"--segment-size: {error}") from None

    def settings_for(self, plan: ServerPlan, pool: dict[str, Any], num_lenders: int) -> Settings:
        """`pool` is what `Cluster.start_pool` gave."""
        policy = {"block_reuse_config": {"policy": plan.reuse_policy}} if plan.reuse_policy else {}
        given = {"kv_cache_config": {"max_tokens": self._cache_tokens, **policy}, **self.options.overrides}
        if not plan.pooled:  # though the file may tune a pool
            settings = load_settings(self.options.model, self.options.config, **given)
            return settings.model_copy(update={"kv_connector_config": None, **plan.sections})
        if self.options.store == "mooncake":
            pool = pool | {"segment_size": self._pool_bytes // num_lenders if plan.lends else 0}
        if not self.options.direct_reads:
            pool = pool | {"kv_connector_config": {"mooncake_store": {"direct_reads": False}}}
        return load_settings(self.options.model, self.options.config, **given, **pool).model_copy(update=plan.sections)


@dataclass(frozen=True, slots=True, kw_only=True)
class Conditions:
    """What a benchmark's figures were measured on. Every report begins with these."""

    model: str
    dtype: str
    kv_cache_dtype: str = "auto"
    device: str
    hardware: str
    """Of the machine that ran the benchmark and measured the floors."""
    pool: str

    @classmethod
    def of(cls, target: Target, server_card: dict[str, Any], *, pooled: bool = True) -> Self:
        from kvrelay.bench import hardware  # it imports torch

        engine = server_card.get("engine") or {}
        device = hardware.pick_device(engine.get("device", target.settings.device))
        return cls(
            model=server_card["id"],
            dtype=engine.get("dtype", target.settings.dtype),
            kv_cache_dtype=engine.get("kv_cache_dtype", target.settings.kv_cache_config.dtype),
            device=str(device),
            hardware=hardware.describe(device),
            pool=target.pool_description if pooled else "no pool",
        )

    @property
    def in_words(self) -> str:
        kv = " with KV in FP8" if self.kv_cache_dtype == "fp8" else ""
        return f"{self.model} in {self.dtype}{kv}, {self.pool}\n{self.hardware}"

    def measure_floors(self, target: Target, lengths: list[int]) -> "ComputeFloors":
        """Call it once the servers have left the device."""
        from kvrelay.bench.hardware import compute_floors

        model, load_format = target.options.model, target.settings.load_format
        return compute_floors(
            model, self.dtype, self.device, load_format, lengths, self.kv_cache_dtype, target.settings.quantization
        )
