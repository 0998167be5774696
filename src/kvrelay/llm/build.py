"""Picks the concrete classes and wires them into an engine."""

import logging
import time
from pathlib import Path

from kvrelay.cache.manager import CacheManager
from kvrelay.cache.pages import PagePool
from kvrelay.config.connector import MooncakeStoreConfig
from kvrelay.config.settings import Settings
from kvrelay.config.sizes import MIB
from kvrelay.connector import CacheSpec, ConnectorContext, KvCacheLayout
from kvrelay.connector.protocol import Connector
from kvrelay.core.traits import ModelTraits
from kvrelay.engine.engine import Engine
from kvrelay.errors import ConfigError
from kvrelay.executor.executor import ModelExecutor
from kvrelay.executor.memory import KvMemory, count_pages
from kvrelay.executor.startup import prepare_model
from kvrelay.llm.connectors import Joined, connect, connect_tiers
from kvrelay.llm.messages import Ready
from kvrelay.model.fingerprint import fingerprint
from kvrelay.model.load import load_model, pick_device
from kvrelay.model.paged_model import PagedModel
from kvrelay.scheduler.scheduler import Scheduler

log = logging.getLogger(__name__)

_MAX_SPARE_BYTES = 256 * MIB


def build_engine(settings: Settings) -> tuple[Engine, Ready]:
    """`settings.model` is a folder."""
    model = load_model(Path(settings.model), settings.dtype, pick_device(settings.device), settings.load_format)
    model.folder = Path(settings.model)
    spec = model.cache_spec(settings.kv_cache_config.tokens_per_block)
    limits = ModelTraits(model.config.vocab_size, _max_seq_len(settings, model), model.eos_tokens)
    timing = prepare_model(model, spec, settings, limits.max_seq_len)
    num_pages, num_spare = _count_pages(settings, spec, model)
    executor = ModelExecutor(
        model, KvMemory(spec, num_pages + num_spare, model.device), settings.max_batch_size, settings.max_num_tokens
    )
    # Before the pool starts its threads, since a capture allows no other use of the device.
    executor.capture_graphs(limits.max_seq_len)

    joined = _join_pool(settings, spec, model)
    lender = joined.connector.worker if joined and joined.connector.worker.capacity_only else None
    connector = joined.connector if joined and not lender else None
    if connector:
        settings = _with_pool_as_lower_tier(settings)
    elif settings.kv_cache_config.has_tiers:
        connector = connect_tiers(settings.kv_cache_config, ConnectorContext(spec, "private"), model.device)
    if connector:
        _register(connector, executor, num_spare)

    spills = connector is not None and connector.scheduler.save_when == "evicted"
    pool = PagePool(num_pages, time.monotonic, num_spare=num_spare, spills=spills)
    cache = CacheManager(spec, pool, settings.kv_cache_config, time.monotonic)
    scheduler = Scheduler(settings, limits, cache, connector, time.monotonic)
    if timing:
        scheduler.pace.record(*timing)
    return Engine(scheduler, executor, connector, lender), _describe(model, spec, limits, num_pages, joined)


def _max_seq_len(settings: Settings, model: PagedModel) -> int:
    longest: int = model.config.max_position_embeddings
    if settings.max_seq_len and settings.max_seq_len > longest:
        raise ConfigError(f"max_seq_len is {settings.max_seq_len}, but the model has only {longest} positions")
    return settings.max_seq_len or longest


def _count_pages(settings: Settings, spec: CacheSpec, model: PagedModel) -> tuple[int, int]:
    """(usable, spare). Spares replace the pages that a read straight into the cache can cost."""
    num_pages = count_pages(settings.kv_cache_config, spec, model.device)
    store = settings.kv_connector_config.store if settings.kv_connector_config else None
    reads_in_place = isinstance(store, MooncakeStoreConfig) and not store.stage_through_host
    return num_pages, max(1, min(num_pages // 4, _MAX_SPARE_BYTES // spec.page_bytes)) if reads_in_place else 0


def _join_pool(settings: Settings, spec: CacheSpec, model: PagedModel) -> Joined | None:
    config = settings.kv_connector_config
    if config is None:
        return None
    return connect(config, ConnectorContext(spec, fingerprint(model.module), config.connector_options), model.device)


def _with_pool_as_lower_tier(settings: Settings) -> Settings:
    config = settings.kv_cache_config
    off = {"host_cache_size": 0, "disk_cache_size": 0, "enable_partial_reuse": False}
    for name, value in off.items():
        if getattr(config, name):
            level = logging.WARNING if name != "enable_partial_reuse" else logging.INFO
            log.log(level, "%s is set to %s, because the pool is the lower tier", name, str(value).lower())
    return settings.model_copy(update={"kv_cache_config": config.model_copy(update=off)})


def _register(connector: Connector, executor: ModelExecutor, num_spare: int) -> None:
    memory = executor.memory
    connector.worker.register_kv_cache_layout(KvCacheLayout(memory.spec, memory.region(), num_spare))
    if connector.uses_layer_hooks:
        executor.call_for_each_layer(connector.worker)


def _describe(model: PagedModel, spec: CacheSpec, limits: ModelTraits, num_pages: int, joined: Joined | None) -> Ready:
    return Ready(
        device=str(model.device),
        dtype=model.dtype,
        vocab_size=limits.vocab_size,
        max_seq_len=limits.max_seq_len,
        tokens_per_block=spec.tokens_per_block,
        cache_tokens=num_pages // len(spec.groups) * spec.tokens_per_block,
        cache_bytes=num_pages * spec.kv_bytes,
        kv_bytes_per_token=len(spec.groups) * spec.kv_bytes // spec.tokens_per_block,
        weight_bytes=model.weight_bytes,
        pool=joined.description if joined else None,
    )
