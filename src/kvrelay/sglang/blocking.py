"""The pool's two halves behind calls that block, as SGLang's storage threads expect."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from typing import TypeVar

import torch

from kvrelay.connector import (
    CacheSpec,
    ConnectorContext,
    ConnectorRequest,
    LoadReport,
    PageRef,
    PageSave,
    PrefixLoad,
    SchedulerOutput,
)
from kvrelay.pool.config import FolderStoreConfig, MooncakeStoreConfig
from kvrelay.pool.connection import connect
from kvrelay.pool.memory import StridedLayout
from kvrelay.pool.scheduler import PoolScheduler
from kvrelay.pool.transfer.devices import pool_device
from kvrelay.pool.worker import PoolWorker

T = TypeVar("T")

_POLL_SECONDS = 0.005
_SECONDS_PER_TOKEN = 0.25 / 1024
"""What SGLang allows a prefetch by default. It stands for the time to recompute, which a backend cannot measure."""


class BlockingPool:
    def __init__(
        self, config: FolderStoreConfig | MooncakeStoreConfig, layout: StridedLayout, fingerprint: str
    ) -> None:
        self.spec, device = layout.spec, pool_device(torch.device("cpu"))
        self._turn = threading.Condition()
        """The halves are made for one thread, so a caller holds this except while it waits."""
        self._ids = count()
        self._reports: dict[int, LoadReport] = {}
        self._held: set[int] = set()
        self.connection = connect(config, ConnectorContext(self.spec, fingerprint, wake=self._wake), device)
        self._scheduler, self._worker = PoolScheduler(self.connection), PoolWorker(self.connection, device)
        try:
            self._worker.register_kv_cache_layout(layout)
        except BaseException:
            self.close()
            raise

    def look_up(self, hashes: Sequence[bytes], spec: CacheSpec) -> list[int]:
        """Each number of leading blocks that can be loaded, in rising order. `spec` has the groups' windows."""
        with self._turn:
            request, size = self._request(hashes, spec), spec.tokens_per_block
            longest = self._wait(lambda: self._scheduler.reserve_prefix(request, 0, 0)).num_tokens // size
            stored = self._scheduler.lookups.stored(request, 0) if longest and spec.sliding_groups else None
            self._scheduler.update_state_after_alloc(request, ())
        if stored is None:
            return [longest] if longest else []
        return [
            end
            for end in range(1, longest + 1)
            if all((group, block) in stored for group in spec.sliding_groups for block in _window(spec, group, end))
        ]

    def load(self, pages: Sequence[PageRef]) -> set[PageRef]:
        """`pages` are in order of block, from 0. Gives those that arrived and passed their check."""
        if not (pages and self.connection.config.loads):
            return set()
        with self._turn:
            load_id, tokens = next(self._ids), (pages[-1].block + 1) * self.spec.tokens_per_block
            load = PrefixLoad(load_id, load_id, 0, tokens, True, tuple(pages), tokens * _SECONDS_PER_TOKEN)
            self._order(SchedulerOutput(prefix_loads=(load,)))
            arrived = self._wait(lambda: self._reports.pop(load_id, None)).arrived
        return {page for page in pages if page.block in arrived.get(page.group, ())}

    def save(self, pages: Sequence[PageRef], begun_at: float) -> bool:
        """Returns once the pages are copied out or given up, and may be reused. Gives whether the pool takes saves."""
        if not self.connection.config.saves:
            return True
        client = self.connection.client
        with self._turn:
            saves = tuple(PageSave(next(self._ids), page, begun_at=begun_at) for page in pages)
            ids, give_up_at = tuple(save.save_id for save in saves), time.monotonic() + client.timeout
            self._held.update(ids)
            self._order(SchedulerOutput(saves=saves))
            self._wait(lambda: self._held.isdisjoint(ids) or time.monotonic() > give_up_at or None)
            if is_late := not self._held.isdisjoint(ids):  # SGLang keeps the host memory of all saves that queue
                self._order(SchedulerOutput(pages_wanted=len(ids), blocking_saves=ids))
                self._wait(lambda: self._held.isdisjoint(ids) or None)
        return not is_late and client.breakers.index_is_up and client.breakers.takes_saves

    def renew(self, hashes: Sequence[bytes]) -> None:
        """Marks a prefix as used, so that its head outlives its tail."""
        with self._turn:
            self._scheduler.request_finished(self._request(hashes, self.spec))
            self._order(SchedulerOutput())

    def stats(self) -> dict[str, float]:
        return self._worker.stats()

    def close(self) -> None:
        self._worker.shutdown()

    def _request(self, hashes: Sequence[bytes], spec: CacheSpec) -> ConnectorRequest:
        tokens = len(hashes) * spec.tokens_per_block
        return ConnectorRequest(next(self._ids), 0, hashes, tokens, tokens * _SECONDS_PER_TOKEN, spec, _is_never_local)

    def _order(self, output: SchedulerOutput) -> None:
        self._worker.start_load_kv(self._scheduler.build_connector_meta(output))

    def _wait(self, outcome: Callable[[], T | None]) -> T:
        while True:
            self._reports.update((each.reservation_id, each) for each in self._worker.get_finished_prefix_loads())
            self._held.difference_update(self._worker.get_finished())
            if (found := outcome()) is not None:
                return found
            self._turn.wait(_POLL_SECONDS)

    def _wake(self) -> None:
        with self._turn:
            self._turn.notify_all()


def with_window(spec: CacheSpec, groups: Sequence[int], blocks: int) -> CacheSpec:
    """`spec`, in which these groups need only the last `blocks` of a prefix."""
    window = blocks * spec.tokens_per_block + 1
    each = (replace(group, window=window) if index in groups else group for index, group in enumerate(spec.groups))
    return replace(spec, groups=tuple(each))


def _window(spec: CacheSpec, group: int, end: int) -> range:
    return range(spec.skipped_blocks(group, end * spec.tokens_per_block).stop, end)


def _is_never_local(group: int, block: int) -> bool:
    """SGLang asks only about what it lacks."""
    return False
