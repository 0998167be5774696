"""Puts the questions of vLLM's scheduler to the pool's deciding half."""

import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, replace
from itertools import count

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput as VllmOutput
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from kvrelay.connector import (
    ConnectorContext,
    ConnectorRequest,
    PageRef,
    PageSave,
    PrefixLoad,
    SchedulerOutput,
    tenant_of,
)
from kvrelay.engine.scheduler.estimator import PrefillEstimator
from kvrelay.pool.connection import connect
from kvrelay.pool.orders import PoolOrders
from kvrelay.pool.scheduler import PoolScheduler
from kvrelay.vllm.adapters import Adapter
from kvrelay.vllm.content import Content, Namer, Names
from kvrelay.vllm.messages import Identity, Step, Timing
from kvrelay.vllm.saves import Saves
from kvrelay.vllm.settings import pool_settings

_LOOKUP_SECONDS = 0.005
"""A healthy pool answers within this. Waiting for it costs less than a seat that stays empty for a step."""


@dataclass(slots=True)
class _Sequence:
    id: int
    request: Request
    names: Future[Names]
    content: Content | None = None
    begun_at: float | None = None
    may_load: bool = True
    was_asked: bool = False
    local_tokens: int = 0
    """vLLM's own hit, when it last asked."""
    prefix: ConnectorRequest | None = None
    follows: str | None = None
    """The request whose load it waits for."""
    num_reused: int = 0
    """The blocks that it did not compute."""
    num_offered: int = 0

    @property
    def tenant(self) -> str | None:
        return tenant_of(self.request.cache_salt or None)


class Scheduler:
    def __init__(self, config: VllmConfig, identity: Identity, cache: KVCacheManager) -> None:
        self._identity, self._spec, self._cache = identity, identity.spec, cache
        self._answered = threading.Event()
        context = ConnectorContext(self._spec, identity.fingerprint, {}, 0, identity.num_shards, self._answered.set)
        self.connection = connect(pool_settings(config), context)
        self._pool, self._namer = PoolScheduler(self.connection), Namer(config)
        self._estimator = PrefillEstimator(identity.attention_share)
        self._ids = count()
        self._saves = Saves(cache.block_pool, config.parallel_config.world_size)
        self._sequences: dict[str, _Sequence] = {}
        self._loading: dict[str, PrefixLoad] = {}
        self._undelivered: dict[str, PrefixLoad] = {}
        self._adapters: dict[int, Adapter] = {}
        self._has_new_weights = self._is_saving = self._lacks_room = False
        self._awaits_room: str | None = None

    def add(self, request: Request) -> None:
        self._sequences[request.request_id] = _Sequence(next(self._ids), request, self._namer.name(request))

    def offer(self, request: Request, local_tokens: int) -> int | None:
        """The tokens that can be loaded after vLLM's own hit, or None if that is not known yet."""
        seq = self._sequences[request.request_id]
        seq.local_tokens, seq.begun_at = local_tokens, seq.begun_at or time.monotonic()
        tokens = self._offer(seq) if self._content(seq) else None
        if tokens is not None:
            self._awaits_room = request.request_id
        return tokens

    def admit(self, request: Request, loaded_tokens: int) -> None:
        """vLLM has given the request its blocks."""
        seq, self._awaits_room = self._sequences[request.request_id], None
        hit_tokens = request.num_computed_tokens or seq.local_tokens  # it is admitted again once its load has ended
        seq.num_offered, seq.num_reused, seq.was_asked = 0, hit_tokens // self._spec.tokens_per_block, False
        if seq.prefix:
            self._pool.update_state_after_alloc(seq.prefix, ())
        if loaded_tokens:
            self._load(seq, range(seq.local_tokens, seq.local_tokens + loaded_tokens))

    def lacks_room(self) -> bool:
        """A running request finds no block. Gives whether saves are about to free some, so that none is preempted."""
        self._lacks_room = True
        return bool(self._saves.blocking())

    def plan(self, output: VllmOutput) -> Step:
        prefills = []
        for request_id, num_tokens in output.num_scheduled_tokens.items():
            seq = self._sequences[request_id]
            start = seq.request.num_computed_tokens
            self._save(seq, start + num_tokens)
            if start < seq.request.num_prompt_tokens:
                prefills.append(range(start, start + num_tokens))
        blocking = self._saves.blocking() if self._lacks_room or self._awaits_room else ()
        loads, adapters = self._undelivered, self._adapters
        self._undelivered, self._adapters, self._lacks_room, self._awaits_room = {}, {}, False, None
        transfers = SchedulerOutput(tuple(loads.values()), self._saves.take(), (), len(blocking), blocking)
        orders = self._pool.build_connector_meta(transfers)
        return Step(
            loads=PoolOrders(orders.prefix_loads),
            saves=replace(orders, prefix_loads=()),
            requests={load.reservation_id: request_id for request_id, load in loads.items()},
            adapters=adapters,
            is_idle=not output.num_scheduled_tokens,
            timing=Timing(prefills, time.monotonic()) if prefills else None,
        )

    def settle(self, output: KVConnectorOutput) -> None:
        if report := output.kv_connector_worker_meta:
            self._saves.finish(report.let_go)
            self._is_saving = report.is_saving
            self._has_new_weights |= report.has_new_weights
            if timing := report.timing:
                self._estimator.record(timing.prefills, timing.planned_at, time.monotonic())
        for request_id in output.finished_recving or ():
            self._end_load(request_id)

    def finish(self, request: Request) -> None:
        if (seq := self._sequences.pop(request.request_id, None)) and seq.prefix:
            self._pool.request_finished(seq.prefix)

    @property
    def has_work(self) -> bool:
        """vLLM then keeps stepping, which is the only way to hear from the workers."""
        return bool(self._saves) or self._is_saving or self._pool.has_meta()

    def shutdown(self) -> None:
        self._namer.shutdown()
        self.connection.close()

    def _content(self, seq: _Sequence) -> Content | None:
        if seq.content is None and seq.names.done():
            seq.content = Content(seq.request, self._identity, seq.names.result())
        return seq.content

    def _offer(self, seq: _Sequence) -> int | None:
        if self._has_new_weights:
            return 0
        seq.prefix = prefix = self._prefix(seq)
        if not seq.may_load or seq.request.skip_reading_prefix_cache or seq.local_tokens >= prefix.max_tokens:
            return 0
        if follows := self._same_load(prefix, seq.local_tokens):
            seq.follows = follows
            return None
        deadline = time.monotonic() + (0 if seq.was_asked else _LOOKUP_SECONDS)
        seq.was_asked, seq.follows = True, None
        while True:
            self._answered.clear()
            if (offer := self._pool.reserve_prefix(prefix, seq.local_tokens, seq.id)) is not None:
                return offer.num_tokens
            if not self._answered.wait(max(0, deadline - time.monotonic())):
                return None

    def _prefix(self, seq: _Sequence) -> ConnectorRequest:
        assert seq.content is not None
        request, size = seq.request, self._spec.tokens_per_block
        hashes = seq.content.hashes()[: (request.num_tokens - 1) // size]  # only computing the last token gives logits
        tokens, local_blocks = len(hashes) * size, seq.local_tokens // size
        seconds = self._estimator.seconds_for(range(tokens))
        return ConnectorRequest(
            seq.id,
            request.num_preemptions,
            hashes,
            tokens,
            seconds,
            self._spec,
            lambda _, block: block < local_blocks,
            tenant=seq.tenant,
        )

    def _same_load(self, prefix: ConnectorRequest, local_tokens: int) -> str | None:
        """A request that is loading pages of which this one needs at least half. They will soon be a local hit."""
        wanted = range(local_tokens // self._spec.tokens_per_block, len(prefix.block_hashes))
        for request_id, load in self._loading.items() if self._cache.enable_caching else ():
            middle = load.pages[(len(load.pages) - 1) // 2]
            if middle.block in wanted and prefix.block_hashes[middle.block] == middle.block_hash:
                return request_id
        return None

    def _load(self, seq: _Sequence, tokens: range) -> None:
        size, request_id = self._spec.tokens_per_block, seq.request.request_id
        pages = tuple(self._pages(seq, range(tokens.start // size, self._spec.blocks_for(tokens.stop))))
        is_async, seconds = self.connection.config.async_load, self._estimator.seconds_for(tokens)
        load = PrefixLoad(
            next(self._ids),
            seq.id,
            tokens.start,
            tokens.stop,
            is_async,
            pages,
            seconds,
            self._estimator.is_known,
            tenant=seq.tenant,
        )
        self._loading[request_id] = self._undelivered[request_id] = load
        self._note_adapter(seq, load.reservation_id)
        for ref in pages:
            self._saves.note_stored(ref)

    def _end_load(self, request_id: str) -> None:
        """By now vLLM has cut the request back to what arrived."""
        load, seq = self._loading.pop(request_id), self._sequences.get(request_id)
        if seq is None or (resumes_at := seq.request.num_computed_tokens) == load.end:
            return
        # The store may go on listing what it cannot deliver, and vLLM would ask for ever.
        for each in self._sequences.values():
            each.may_load &= each is not seq and each.follows != request_id
        if (usage := seq.request.prefill_stats) and resumes_at and not seq.request.num_preemptions:
            usage.set(seq.request.num_prompt_tokens, load.start, resumes_at - load.start)

    def _save(self, seq: _Sequence, computed_tokens: int) -> None:
        """Drafts and placeholders are not among the request's tokens, so no block with one of them has a hash."""
        end = min(computed_tokens, seq.request.num_tokens) // self._spec.tokens_per_block
        if end <= seq.num_offered or self._has_new_weights or self._pool.save_when == "never" or seq.content is None:
            return
        end, tenant = min(end, len(seq.content.hashes())), seq.tenant
        for ref in self._pages(seq, range(seq.num_offered, end)):
            is_passing = ref.block in self._spec.skipped_blocks(ref.group, seq.request.num_prompt_tokens - 1)
            is_reused = ref.block < seq.num_reused
            save = PageSave(next(self._ids), ref, is_reused, is_passing, begun_at=seq.begun_at, tenant=tenant)
            if self._saves.offer(save):
                self._note_adapter(seq, save.save_id)
        seq.num_offered = end

    def _pages(self, seq: _Sequence, blocks: range) -> list[PageRef]:
        """A sliding group has none for the blocks that have left its window."""
        assert seq.content is not None
        hashes, tables = seq.content.hashes(), self._cache.get_blocks(seq.request.request_id).blocks
        return [
            PageRef(group, block, hashes[block], table[block].block_id)
            for block in blocks
            for group, table in enumerate(tables)
            if not table[block].is_null
        ]

    def _note_adapter(self, seq: _Sequence, transfer_id: int) -> None:
        if seq.content and seq.content.adapter:
            self._adapters[transfer_id] = seq.content.adapter
