"""Gives the orders in vLLM's steps to the pool's worker half, on one rank."""

import logging
import threading
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvrelay.connector import ConnectorContext, LoadReport, PrefixLoad
from kvrelay.errors import ConfigError, KvRelayError
from kvrelay.pool.connection import connect
from kvrelay.pool.orders import PoolOrders
from kvrelay.pool.transfer.devices import pool_device
from kvrelay.pool.worker import PoolWorker
from kvrelay.vllm.identity import identify
from kvrelay.vllm.layout import Cache, describe
from kvrelay.vllm.messages import Identity, Report, Step
from kvrelay.vllm.settings import pool_settings
from kvrelay.vllm.weights import Weights, calling_worker

log = logging.getLogger(__name__)

_IDLE_SECONDS = 0.004
"""A step that computes nothing waits this long for a load. vLLM's polling would take the GIL from it."""


class Worker:
    def __init__(
        self,
        config: VllmConfig,
        cache_config: KVCacheConfig,
        groups: list[list[str]],
        views: Mapping[str, torch.Tensor],
    ) -> None:
        engine, ranks = calling_worker(), get_tp_group()
        if (outer := engine.vllm_config.kv_transfer_config.kv_connector) != "KvRelayConnector":
            raise ConfigError(f"KvRelayConnector does not work inside a {outer}")
        cache = describe(config, cache_config, groups, views)
        self.identity, why_private = _identify_once(config, cache, engine.get_model())
        self._weights, place = Weights(engine), next(iter(views.values())).device
        self._stream = torch.cuda.Stream(place) if place.type == "cuda" else None
        shard, copy = divmod(ranks.rank_in_group, ranks.world_size // self.identity.num_shards)
        self._saves_pages = copy == 0
        self._load_ended = threading.Event()
        spec, device = self.identity.spec, pool_device(place)
        context = ConnectorContext(
            spec, self.identity.fingerprint, {}, shard, self.identity.num_shards, self._load_ended.set
        )
        connection = connect(pool_settings(config), context, device)
        self.pool = PoolWorker(connection, device)
        if not self.pool.capacity_only:
            self.pool.register_kv_cache_layout(cache.layout)
        self._loads: dict[int, tuple[str, PrefixLoad]] = {}
        self._refused_loads: list[LoadReport] = []
        self._refused_saves: list[int] = []
        self._bad_pages: set[int] = set()
        self._num_unwritten = 0
        if ranks.rank_in_group == 0:
            sharing = f"of vLLM alone, since {why_private}" if why_private else "that kvrelay's engine can share"
            log.info("pool: %s; blocks of %d tokens, %s", connection.description, spec.tokens_per_block, sharing)

    def start_loads(self, step: Step) -> None:
        if self._stream is None and (step.loads.prefix_loads or step.saves.saves):
            self._weights.check_sample()
        allowed = []
        for load in step.loads.prefix_loads:
            self._loads[load.reservation_id] = (step.requests[load.reservation_id], load)
            if self._is_rightly_named(step, load.reservation_id):
                allowed.append(load)
            else:
                self._refused_loads.append(load.report(()))
        if allowed:
            self._start(PoolOrders(tuple(allowed)))

    def start_saves(self, step: Step) -> None:
        allowed = []
        for save in step.saves.saves:
            if self._saves_pages and self._is_rightly_named(step, save.save_id):
                allowed.append(save)
            else:
                self._refused_saves.append(save.save_id)
        if self._saves_pages and (allowed or step.saves.blocking_saves or step.saves.renewals):
            self._start(replace(step.saves, saves=tuple(allowed)))

    def ended_loads(self, step: Step) -> KVConnectorTransferResults:
        if step.is_idle and not self._refused_loads and (self._loads or self.pool.num_unwritten_pages):
            self._load_ended.wait(_IDLE_SECONDS)
        self._load_ended.clear()
        reports, self._refused_loads = self._refused_loads + self.pool.get_finished_prefix_loads(), []
        results = KVConnectorTransferResults()
        for report in reports:
            request_id, load = self._loads.pop(report.reservation_id)
            arrived = {} if self._weights.are_replaced else report.arrived
            lacking = {ref.page for ref in load.pages if ref.block not in arrived.get(ref.group, ())}
            results.finished_recving.add(request_id)
            if self._keeps_part_of_a_load:
                self._bad_pages |= lacking
            elif lacking:
                results.failed_recving.add(request_id)
        return results

    def take_bad_pages(self) -> set[int]:
        pages, self._bad_pages = self._bad_pages, set()
        return pages

    def report(self, step: Step) -> Report:
        let_go, self._refused_saves = Counter(self._refused_saves + self.pool.get_finished()), []
        return Report(let_go, self._num_unwritten > 0, self._weights.are_replaced, step.timing)

    def stats(self) -> dict[str, float]:
        """vLLM steps on only while the count that it last heard is not 0. Renewals are not worth that."""
        self._num_unwritten = self.pool.num_unwritten_pages
        return self.pool.stats() | {"pool_saves_pending": self._num_unwritten}

    @property
    def _keeps_part_of_a_load(self) -> bool:
        """vLLM cannot with several groups. With a window it would resume on earlier blocks that were never loaded."""
        return len(self.identity.spec.groups) == 1 and not self.identity.spec.sliding_groups

    def _is_rightly_named(self, step: Step, transfer_id: int) -> bool:
        adapter = step.adapters.get(transfer_id)
        return not self._weights.are_replaced and (adapter is None or self._weights.adapters.note(adapter))

    def _start(self, orders: PoolOrders) -> None:
        if self._stream is None:
            self.pool.start_load_kv(orders)
        else:
            done = torch.cuda.current_stream(self._stream.device).record_event(torch.cuda.Event(blocking=True))
            self.pool.start_load_kv(orders, partial(self._wait_for_device, done))

    def _wait_for_device(self, done: torch.cuda.Event) -> None:
        """On another thread, so the sample is checked here, where waiting for a GPU holds up no step."""
        done.synchronize()
        with torch.cuda.stream(self._stream):
            self._weights.check_sample()
        if self._weights.are_replaced:
            raise KvRelayError("the weights are no longer those that the keys name")


def _identify_once(config: VllmConfig, cache: Cache, model: torch.nn.Module) -> tuple[Identity, str | None]:
    """Only rank 0 reads the files. The others must hear of a refusal too, or they would wait for it."""
    ranks = get_tp_group()
    outcome: tuple[Identity, str | None] | ConfigError = ConfigError("rank 0 has not named the model")
    if ranks.rank_in_group == 0:
        try:
            outcome = identify(config, cache, model)
        except ConfigError as error:
            outcome = error
    outcome = ranks.broadcast_object(outcome)
    if isinstance(outcome, ConfigError):
        raise outcome
    return outcome
