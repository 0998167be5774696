"""Wires the ranks' parts into an engine."""

import time
from collections.abc import Callable
from dataclasses import replace

from kvrelay.cache.manager import CacheManager
from kvrelay.cache.pages import PagePool
from kvrelay.config.settings import Settings
from kvrelay.connector.values import never_wake
from kvrelay.engine.engine import Engine, Executor
from kvrelay.engine.ranks import ExecutorOnAllRanks, Followers
from kvrelay.errors import EngineError
from kvrelay.executor.lockstep import Lockstep
from kvrelay.llm.commands import Commandable
from kvrelay.llm.grammar_gate import GatedEngine
from kvrelay.llm.messages import Ready
from kvrelay.llm.owners import Owners
from kvrelay.llm.parts import Parts, build_parts
from kvrelay.llm.team import Team
from kvrelay.scheduler.owners import OwnerChoice
from kvrelay.scheduler.scheduler import Scheduler


def build_engine(
    settings: Settings, on_rank_lost: Callable[[Exception], None] | None = None, wake: Callable[[], None] = never_wake
) -> tuple[Commandable, Ready]:
    """`settings.model` is a folder. `on_rank_lost` comes on another thread, since a collective may hang."""
    if settings.tensor_parallel_size == 1:
        parts = build_parts(settings, wake=wake)
        return make_engine(parts, parts.executor), parts.ready
    team = Team(settings, on_rank_lost)
    try:
        parts = build_parts(settings, team.place, wake)
    except BaseException as error:
        refusal = team.refusal() if isinstance(error, EngineError) else None
        team.disband(patience=0)
        if refusal:
            raise refusal from None
        raise
    return (_lead_owners if settings.enable_attention_dp else _lead_followers)(parts, team), parts.ready


def make_engine(parts: Parts, executor: Executor, on_shutdown: Callable[[], None] | None = None) -> Engine:
    settings, connector = parts.settings, parts.connector
    if connector and settings.kv_connector_config and settings.kv_connector_config.connector_module:
        connector = replace(connector, vet=parts.executor.memory.finite)
    spills = connector is not None and connector.scheduler.save_when == "evicted"
    pool = PagePool(parts.num_pages, time.monotonic, num_spare=parts.num_spare, spills=spills)
    cache = CacheManager(parts.executor.memory.spec, pool, settings.kv_cache_config, time.monotonic)
    scheduler = Scheduler(settings, parts.traits, cache, connector, time.monotonic, parts.tickets)
    if parts.timing:
        scheduler.pace.record(*parts.timing)
    workers = (connector, parts.lender, parts.courier)
    return GatedEngine(parts.compiler.prepare, settings.max_queued_requests, scheduler, executor, *workers, on_shutdown)


def _lead_followers(parts: Parts, team: Team) -> Engine:
    followers = Followers(team.links)
    # In the order of `Parts.workers`.
    connector = parts.connector and replace(parts.connector, worker=followers.beside(parts.connector.worker))
    lender, courier = (worker and followers.beside(worker) for worker in (parts.lender, parts.courier))
    spread = replace(parts, connector=connector, lender=lender, courier=courier)
    return make_engine(spread, ExecutorOnAllRanks(parts.executor, followers), team.disband)


def _lead_owners(parts: Parts, team: Team) -> Owners:
    lockstep, spec = Lockstep(parts.executor, team.place.group), parts.executor.memory.spec
    choice = OwnerChoice(team.place.group.size, spec.tokens_per_block, parts.num_pages // len(spec.groups))
    return Owners(make_engine(parts, lockstep, team.disband), lockstep, team.links, choice)
