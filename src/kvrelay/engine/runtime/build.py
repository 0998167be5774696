"""Wires the ranks' components into an engine."""

import time
from collections.abc import Callable
from dataclasses import replace

from kvrelay.config.settings import Settings
from kvrelay.connector.values import never_wake
from kvrelay.core.messages import Ready
from kvrelay.engine.cache.manager import CacheManager
from kvrelay.engine.cache.pages import PageAllocator
from kvrelay.engine.commands import Commandable
from kvrelay.engine.engine import Engine, Executor
from kvrelay.engine.executor.lockstep import Lockstep
from kvrelay.engine.parallel.data_parallel import DataParallelEngine
from kvrelay.engine.parallel.rank_chooser import RankChooser
from kvrelay.engine.parallel.tensor_parallel import ExecutorOnAllRanks, Followers
from kvrelay.engine.runtime.components import RankComponents, build_components
from kvrelay.engine.runtime.launcher import RankLauncher
from kvrelay.engine.scheduler.scheduler import Scheduler
from kvrelay.errors import EngineError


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
    components: RankComponents, executor: Executor, on_shutdown: Callable[[], None] | None = None
) -> Engine:
    settings, connector = components.settings, components.connector
    if connector and settings.kv_connector_config and settings.kv_connector_config.connector_module:
        connector = replace(connector, vet=components.executor.memory.finite)
    spills, clock = connector is not None and connector.is_lower_tier, time.monotonic
    pages = PageAllocator(components.num_pages, clock, num_spare=components.num_spare, spills=spills)
    cache = CacheManager(components.executor.memory.spec, pages, settings.kv_cache_config, clock)
    traits, compile_grammar = components.traits, components.compiler.prepare
    scheduler = Scheduler(settings, traits, cache, connector, clock, components.tickets, compile_grammar)
    if components.timing:
        scheduler.estimator.record(*components.timing)
    return Engine(scheduler, executor, connector, components.capacity_worker, components.handoff_worker, on_shutdown)


def _lead_followers(components: RankComponents, launcher: RankLauncher) -> Engine:
    followers = Followers(launcher.links)
    # In the order of `RankComponents.workers`.
    connector = components.connector and replace(
        components.connector, worker=followers.beside(components.connector.worker)
    )
    capacity_worker = components.capacity_worker and followers.beside(components.capacity_worker)
    handoff_worker = components.handoff_worker and followers.beside(components.handoff_worker)
    spread = replace(components, connector=connector, capacity_worker=capacity_worker, handoff_worker=handoff_worker)
    return make_engine(spread, ExecutorOnAllRanks(components.executor, followers), launcher.shutdown)


def _lead_owners(components: RankComponents, launcher: RankLauncher) -> DataParallelEngine:
    lockstep, spec = Lockstep(components.executor, launcher.placement.group), components.executor.memory.spec
    chooser = RankChooser(
        launcher.placement.group.size, spec.tokens_per_block, components.num_pages // len(spec.groups)
    )
    return DataParallelEngine(make_engine(components, lockstep, launcher.shutdown), lockstep, launcher.links, chooser)
