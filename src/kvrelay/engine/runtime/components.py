"""Picks the concrete classes for one rank: its model, its memory, and the workers that move its pages."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from kvrelay.config.settings import Settings
from kvrelay.connector import CacheSpec, ConnectorContext, KvCacheConnectorWorker, KvCacheLayout
from kvrelay.connector.values import never_wake
from kvrelay.core.messages import Ready
from kvrelay.core.tickets import Endpoint, Signer, TicketIssuer
from kvrelay.core.traits import ModelTraits
from kvrelay.engine.executor.distributed import TorchGroup
from kvrelay.engine.executor.executor import ModelExecutor
from kvrelay.engine.executor.memory import KvMemory, count_pages
from kvrelay.engine.executor.warmup import Timing, prepare_model
from kvrelay.engine.handoff.orders import TakesHandoffs, Tickets
from kvrelay.engine.runtime.connectors import ConnectorSetup, connect, connect_handoffs, connect_tiers
from kvrelay.engine.sampling.grammars import Compiler
from kvrelay.engine.scheduler.connector import Connector
from kvrelay.errors import ConfigError
from kvrelay.model.assemble import assemble
from kvrelay.model.load import pick_device
from kvrelay.model.paged_model import PagedModel
from kvrelay.pool.config import MooncakeStoreConfig
from kvrelay.system.sizes import MIB

log = logging.getLogger(__name__)

_MAX_SPARE_BYTES = 256 * MIB


class RankPlacement(NamedTuple):
    """Of one rank among several."""

    group: TorchGroup
    device: torch.device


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
    connector: Connector | None
    capacity_worker: KvCacheConnectorWorker | None
    handoff_worker: TakesHandoffs | None
    tickets: Tickets | None
    ready: Ready

    @property
    def workers(self) -> list[KvCacheConnectorWorker]:
        return [
            worker
            for worker in (self.connector and self.connector.worker, self.capacity_worker, self.handoff_worker)
            if worker
        ]


def build_components(
    settings: Settings, placement: RankPlacement | None = None, wake: Callable[[], None] = never_wake
) -> RankComponents:
    signer = Signer() if settings.cache_transceiver_config else None  # before the model takes minutes to load
    group, device = placement or (None, pick_device(settings.device))
    model, fingerprint = assemble(settings, device, group)
    spec, traits = model.cache_spec(settings.kv_cache_config.tokens_per_block), _traits(settings, model)
    timing = prepare_model(model, spec, settings, traits.max_seq_len)
    num_pages, num_spare = _count_pages(settings, spec, device, group)
    memory = KvMemory(spec, num_pages + num_spare, device)
    executor = ModelExecutor(model, memory, settings.max_batch_size, settings.max_num_tokens)
    # Before the pool starts its threads, since a capture allows no other use of the device.
    executor.capture_graphs(traits.max_seq_len)
    sharers = None if settings.enable_attention_dp else group
    compiler = Compiler(model.folder, traits.vocab_size, traits.eos_tokens)
    if not sharers or sharers.rank == 0:  # the others take rank 0's tokens
        compiler.warm_up()
        executor.follow_grammars(compiler, 2 * settings.max_batch_size)

    config, layout = settings.kv_connector_config, KvCacheLayout(spec, memory.region(), num_spare)
    rank = (sharers.rank, sharers.size) if sharers else (0, 1)
    context = ConnectorContext(spec, fingerprint, config.connector_options if config else {}, *rank, wake)
    setup = connect(config, context, device) if config else None
    capacity_worker = setup.connector.worker if setup and setup.connector.worker.capacity_only else None
    connector = setup.connector if setup and not capacity_worker else None
    settings = _reconciled(settings, has_pool=connector is not None)
    if settings.kv_cache_config.has_tiers:
        connector = connect_tiers(settings.kv_cache_config, ConnectorContext(spec, "private", wake=wake), device)
    if connector:
        connector.worker.register_kv_cache_layout(layout)
        if connector.uses_layer_hooks:
            executor.call_for_each_layer(connector.worker)

    handoff_worker = tickets = None
    if signer and (transceiver := settings.cache_transceiver_config):
        handoff_worker = connect_handoffs(transceiver, signer, context, device, setup)
        handoff_worker.register_kv_cache_layout(layout)
        senders = sharers.all_gather_object(handoff_worker.endpoint, Endpoint) if sharers else [handoff_worker.endpoint]
        tickets = TicketIssuer(signer, senders, transceiver.kv_transfer_timeout_ms / 1000)
    if group:
        group.all_gather_object(True, bool)  # so that no request finds a rank still waiting for the pool
    ready = _describe(settings, model, spec, traits, num_pages, setup)
    return RankComponents(
        settings,
        traits,
        executor,
        compiler,
        timing,
        num_pages,
        num_spare,
        connector,
        capacity_worker,
        handoff_worker,
        tickets,
        ready,
    )


def _traits(settings: Settings, model: PagedModel) -> ModelTraits:
    longest = model.context.longest
    if settings.max_seq_len and settings.max_seq_len > longest:
        raise ConfigError(f"max_seq_len is {settings.max_seq_len}, but the model has only {longest} positions")
    return ModelTraits(
        vocab_size=model.config.vocab_size,
        max_seq_len=settings.max_seq_len or model.context.default,
        eos_tokens=model.eos_tokens,
        adapters=model.attached.adapters.digests if model.attached.adapters else {},
        image_token=model.vision.image_token if model.vision else -1,
        max_drafts=model.max_drafts,
        attention_share=model.attention_share,
    )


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
    setup: ConnectorSetup | None,
) -> Ready:
    """Bytes are those of one rank."""
    size, speculation = settings.tensor_parallel_size, settings.speculative_config
    features = {
        f"{size} {'attention-DP owners' if settings.enable_attention_dp else 'tensor-parallel ranks'}": size > 1,
        f"up to {traits.max_drafts} draft tokens": speculation,
        "images": model.vision,
        "hand-offs": settings.cache_transceiver_config,
    }
    return Ready(
        device=str(model.device),
        dtype=model.dtype,
        vocab_size=traits.vocab_size,
        max_seq_len=traits.max_seq_len,
        tokens_per_block=spec.tokens_per_block,
        cache_tokens=num_pages // len(spec.groups) * spec.tokens_per_block,
        cache_bytes=num_pages * spec.kv_bytes,
        kv_bytes_per_token=len(spec.groups) * spec.kv_bytes // spec.tokens_per_block,
        weight_bytes=model.weight_bytes,
        pool=setup.description if setup else None,
        adapters=tuple(traits.adapters),
        features=tuple(words for words, is_on in features.items() if is_on),
    )
