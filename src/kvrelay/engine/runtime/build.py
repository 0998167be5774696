"""Builds each rank's components from the settings, and joins them into an engine."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from kvrelay.config.settings import Settings
from kvrelay.connector import CacheSpec, ConnectorContext, KvCacheLayout
from kvrelay.connector.values import never_wake
from kvrelay.core.adapters import Adapter
from kvrelay.core.messages import Ready
from kvrelay.core.tickets import Signer
from kvrelay.core.traits import ModelTraits
from kvrelay.engine.cache.manager import CacheManager
from kvrelay.engine.cache.pages import PageAllocator
from kvrelay.engine.commands import Commandable
from kvrelay.engine.engine import AdapterWriter, Engine, Executor
from kvrelay.engine.executor.executor import ModelExecutor
from kvrelay.engine.executor.memory import KvMemory, count_pages
from kvrelay.engine.executor.warmup import Timing, prepare_model
from kvrelay.engine.parallel.collectives import TorchGroup
from kvrelay.engine.parallel.data_parallel import DataParallelEngine, Lockstep
from kvrelay.engine.parallel.rank_chooser import RankChooser
from kvrelay.engine.parallel.tensor_parallel import EncoderOnAllRanks, ExecutorOnAllRanks, Followers, WriterOnAllRanks
from kvrelay.engine.runtime.adapter_writer import SlotWriter
from kvrelay.engine.runtime.connectors import (
    ConnectorSetup,
    Workers,
    connect,
    load_stages,
    start_workers,
)
from kvrelay.engine.runtime.launcher import RankLauncher, RankPlacement
from kvrelay.engine.sampling.grammars import Compiler
from kvrelay.engine.scheduler.images import ImageEncoder
from kvrelay.engine.scheduler.scheduler import Scheduler
from kvrelay.errors import ConfigError, EngineError
from kvrelay.model.assemble import assemble
from kvrelay.model.load import pick_device
from kvrelay.model.lora import AdapterSlots
from kvrelay.model.paged_model import PagedModel
from kvrelay.model.sharding import ranks_per_kv_head
from kvrelay.pool.config import MooncakeStoreConfig
from kvrelay.pool.transfer.devices import pool_device
from kvrelay.pool.worker import PoolWorker
from kvrelay.system.sizes import MIB

log = logging.getLogger(__name__)

_MAX_SPARE_BYTES = 256 * MIB


@dataclass(frozen=True, slots=True)
class RankComponents:
    settings: Settings
    """Less what cannot be used together with the rest."""
    traits: ModelTraits
    executor: ModelExecutor
    compiler: Compiler
    timing: Timing | None
    num_pages: int
    num_spare: int
    workers: Workers
    ready: Ready
    adapter_writer: AdapterWriter | None


def build_components(
    settings: Settings, placement: RankPlacement | None = None, wake: Callable[[], None] = never_wake
) -> RankComponents:
    if settings.lora_root and not settings.lora_root.is_dir():
        raise ConfigError(f"lora_root {settings.lora_root} is not a folder")
    signer = Signer() if settings.cache_transceiver_config else None  # before the model takes minutes to load
    group, device = placement or (None, pick_device(settings.device))
    model, fingerprint = assemble(settings, device, group)
    spec, traits = model.cache_spec(settings.kv_cache_config.tokens_per_block), _traits(settings, model)
    timing = prepare_model(model, spec, settings, traits.max_seq_len)
    num_pages, num_spare = _count_pages(settings, spec, device, group)
    memory = KvMemory(spec, num_pages + num_spare, device)
    stages = load_stages(settings, spec, pool_device(device))
    executor = ModelExecutor(model, memory, settings.max_batch_size, settings.max_num_tokens, stages)
    # Before the pool starts its threads, since a capture allows no other use of the device.
    executor.capture_graphs(traits.max_seq_len)
    sharers = None if settings.enable_attention_dp else group
    compiler = Compiler(model.folder, traits.vocab_size, traits.eos_tokens)
    if not sharers or sharers.rank == 0:  # the others take rank 0's tokens
        compiler.warm_up()
        executor.follow_grammars(compiler, 2 * settings.max_batch_size)

    config, layout = settings.kv_connector_config, KvCacheLayout(spec, memory.region(), num_spare)
    rank = (sharers.rank, sharers.size) if sharers else (0, 1)
    copies = ranks_per_kv_head(model.config, sharers.size) if sharers else 1
    context = ConnectorContext(spec, fingerprint, config.connector_options if config else {}, *rank, wake, copies)
    pool = connect(config, context, memory) if config else None
    settings = _reconciled(settings, has_pool=pool is not None and not pool.connector.worker.capacity_only)
    workers = start_workers(settings, context, layout, pool, signer, sharers)
    if workers.connector and workers.connector.uses_layer_hooks:
        executor.call_for_each_layer(workers.connector.worker)
    if stages and pool and isinstance(pool.connector.worker, PoolWorker):
        executor.follow_loads(pool.connector.worker.load_by_layer(layout, stages))
    if group:
        group.all_gather_object(True, bool)  # so that no request finds a rank still waiting for the pool
    ready = _describe(settings, model, spec, traits, num_pages, pool)
    slots, root = model.attached.adapters, settings.lora_root
    writer = SlotWriter(slots, root, device, wake) if root and isinstance(slots, AdapterSlots) else None
    return RankComponents(settings, traits, executor, compiler, timing, num_pages, num_spare, workers, ready, writer)


def _adapters(model: PagedModel) -> dict[str, Adapter]:
    digests = model.attached.adapters.digests if model.attached.adapters else {}
    return {name: Adapter(slot, digest) for slot, (name, digest) in enumerate(digests.items(), 1)}


def _traits(settings: Settings, model: PagedModel) -> ModelTraits:
    longest = model.context.longest
    if settings.max_seq_len and settings.max_seq_len > longest:
        raise ConfigError(f"max_seq_len is {settings.max_seq_len}, but the model has only {longest} positions")
    return ModelTraits(
        vocab_size=model.config.vocab_size,
        max_seq_len=settings.max_seq_len or model.context.default,
        eos_tokens=model.eos_tokens,
        image_token=model.vision.image_token if model.vision else -1,
        max_drafts=model.max_drafts,
        attention_share=model.attention_share,
    ).with_adapters(_adapters(model))


def _count_pages(
    settings: Settings, spec: CacheSpec, device: torch.device, group: TorchGroup | None
) -> tuple[int, int]:
    """(usable, spare). Spares replace the pages that a read straight into the cache can cost."""
    shares_memory = group is not None and (device.type == "cpu" or ":" in settings.device)
    num_pages = count_pages(
        settings.kv_cache_config, spec, device, settings.tensor_parallel_size if shares_memory else 1
    )
    if group:
        num_pages = min(group.all_gather_object(num_pages, int))
    store = settings.kv_connector_config.store if settings.kv_connector_config else None
    reads_in_place = isinstance(store, MooncakeStoreConfig) and not store.stage_through_host
    return num_pages, max(1, min(num_pages // 4, _MAX_SPARE_BYTES // spec.page_bytes)) if reads_in_place else 0


def _reconciled(settings: Settings, *, has_pool: bool) -> Settings:
    config = settings.kv_cache_config
    off: dict[str, str] = {}
    if has_pool:
        off |= dict.fromkeys(
            ("host_cache_size", "disk_cache_size", "enable_partial_reuse"), "the pool is the lower tier"
        )
    if settings.speculative_config:
        off["enable_partial_reuse"] = "a draft's KV depends on the next token"
    changes = {name: type(getattr(config, name))() for name in off if getattr(config, name)}
    for name, value in changes.items():
        level = logging.WARNING if name != "enable_partial_reuse" else logging.INFO
        log.log(level, "%s is set to %s, because %s", name, str(value).lower(), off[name])
    return settings.model_copy(update={"kv_cache_config": config.model_copy(update=changes)})


def _describe(
    settings: Settings,
    model: PagedModel,
    spec: CacheSpec,
    traits: ModelTraits,
    num_pages: int,
    pool: ConnectorSetup | None,
) -> Ready:
    """Bytes are those of one rank."""
    size, speculation = settings.tensor_parallel_size, settings.speculative_config
    features = {
        f"{size} {'attention-DP owners' if settings.enable_attention_dp else 'tensor-parallel ranks'}": size > 1,
        f"up to {traits.max_drafts} draft tokens": speculation,
        "KV in FP8": spec.rounding,
        "images": model.vision,
        f"room for {settings.max_loras} adapters of rank {settings.max_lora_rank}": settings.lora_root,
        "hand-offs": settings.cache_transceiver_config,
    }
    return Ready(
        device=str(model.device),
        dtype=model.dtype,
        vocab_size=traits.vocab_size,
        max_seq_len=traits.max_seq_len,
        tokens_per_block=spec.tokens_per_block,
        cache_tokens=spec.tokens_in(num_pages),
        cache_bytes=num_pages * spec.kv_bytes,
        kv_bytes_per_token=len(spec.attention_groups) * spec.kv_bytes // spec.tokens_per_block,
        weight_bytes=model.weight_bytes,
        pool=pool.description if pool else None,
        adapters=_adapters(model),
        features=tuple(words for words, is_on in features.items() if is_on),
        kv_cache_dtype="fp8" if spec.rounding else model.dtype,
        snapshot_bytes=len(spec.state_groups) * spec.kv_bytes,
    )


def build_engine(
    settings: Settings, on_rank_lost: Callable[[Exception], None] | None = None, wake: Callable[[], None] = never_wake
) -> tuple[Commandable, Ready]:
    """`settings.model` is a folder. `on_rank_lost` comes on another thread, since a collective may hang."""
    if settings.tensor_parallel_size == 1:
        components = build_components(settings, wake=wake)
        return make_engine(components, components.executor), components.ready
    launcher = RankLauncher(settings, on_rank_lost)
    try:
        components = build_components(settings, launcher.placement, wake)
    except BaseException as error:
        refusal = launcher.refusal() if isinstance(error, EngineError) else None
        launcher.shutdown(patience=0)
        if refusal:
            raise refusal from None
        raise
    return (_lead_owners if settings.enable_attention_dp else _lead_followers)(components, launcher), components.ready


def make_engine(
    components: RankComponents,
    executor: Executor,
    on_shutdown: Callable[[], None] | None = None,
    encoder: ImageEncoder | None = None,
) -> Engine:
    """`executor` and `encoder` may stand for those of several ranks."""
    settings, workers = components.settings, components.workers
    connector = workers.connector
    spills, clock = connector is not None and connector.is_lower_tier, time.monotonic
    pages = PageAllocator(components.num_pages, clock, num_spare=components.num_spare, spills=spills)
    spec, has_events = components.executor.memory.spec, settings.kv_events_config.enable_kv_cache_events
    cache = CacheManager(spec, pages, settings.kv_cache_config, clock, tracks_changes=has_events)
    traits, compile_grammar = components.traits, components.compiler.prepare
    encoder = (encoder or components.executor.images) if components.executor.model.vision else None
    scheduler = Scheduler(settings, traits, cache, connector, clock, workers.tickets, compile_grammar, encoder)
    if components.timing:
        scheduler.estimator.record(*components.timing)
    return Engine(
        scheduler, executor, connector, workers.capacity, workers.handoff, on_shutdown, components.adapter_writer
    )


def _lead_followers(components: RankComponents, launcher: RankLauncher) -> Engine:
    followers = Followers(launcher.links)
    writer = components.adapter_writer and WriterOnAllRanks(components.adapter_writer, followers)
    spread = replace(components, workers=components.workers.on_all_ranks(followers), adapter_writer=writer)
    encoder = EncoderOnAllRanks(components.executor.images, followers)
    return make_engine(spread, ExecutorOnAllRanks(components.executor, followers), launcher.shutdown, encoder)


def _lead_owners(components: RankComponents, launcher: RankLauncher) -> DataParallelEngine:
    lockstep, spec = Lockstep(components.executor, launcher.placement.group), components.executor.memory.spec
    chooser = RankChooser(
        launcher.placement.group.size,
        spec.tokens_per_block,
        spec.tokens_in(components.num_pages) // spec.tokens_per_block,
    )
    return DataParallelEngine(make_engine(components, lockstep, launcher.shutdown), lockstep, launcher.links, chooser)
