"""Publishes computed pages in the background. Saving gives way to serving, never the other way round.

A save waits in the *backlog*, holding its page; is *staged*, which lets the page go; and is then written.
"""

import asyncio
import logging
import math
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from kvrelay.connector import PageSave
from kvrelay.core.layout import ceil_div
from kvrelay.pool.context import TransferContext
from kvrelay.pool.keys import PageName, checksum_seed
from kvrelay.pool.stores.base import PageWrite, StoreError, Write
from kvrelay.pool.superseded import mark_of

log = logging.getLogger(__name__)

MAX_BACKLOG_PAGES = 1 << 15
_WRITERS = 4
_WRITE_SECONDS = 5.0
"""For each `pages_per_call` pages."""
_QUICK_WRITE_SECONDS = 0.25
_SHED_AFTER_SECONDS = 0.1
"""A backlog younger than this is a store keeping up, and is worth waiting for."""
_WARNING_SECONDS = 60.0
_RETRY_PAUSE_SECONDS = 0.025
_ROOM_SECONDS = 2.0
"""How long to retry with no page taken. Longer than a lease, since a pool evicts nothing that was just looked up."""
_PASSING = (Write.NO_ROOM, Write.UNFINISHED)


class _Queued(NamedTuple):
    save: PageSave
    name: PageName
    since: float


def count_writes(saves: Sequence[PageSave]) -> int:
    """With their marks: see `superseded.py`."""
    return sum(1 + save.for_one_turn for save in saves)


class Saver:
    def __init__(
        self, context: TransferContext, let_go: Callable[[Iterable[int]], None], batch_size: int, *, is_patient: bool
    ) -> None:
        self._context, self._client, self._let_go = context, context.client, let_go
        self._large_batch = max(context.pages_per_call, min(batch_size, context.staging.size // _WRITERS))
        self._batch_size = context.pages_per_call
        """Large while writes are quick: each call takes the interpreter's lock from the model's thread many times."""
        least = self._client.timeout if is_patient else 0
        self._grace_seconds, self._room_seconds = max(_SHED_AFTER_SECONDS, least), max(_ROOM_SECONDS, least)
        self._backlog: dict[int, _Queued] = {}
        self._unchecked: dict[int, _Queued] = {}
        self._in_place: dict[int, _Queued] = {}
        self._staged: deque[PageWrite] = deque()
        self._stagers = _BoundedWorkers(context, 1, self._stage)
        self._writers = _BoundedWorkers(context, _WRITERS, self._write)
        self._some_ended = asyncio.Event()
        self._next_warning = -math.inf
        self.num_added = 0
        self.num_ended = 0

    @property
    def num_quarantined(self) -> int:
        return self._context.staging.num_set_aside

    def add(self, saves: Sequence[PageSave]) -> None:
        self.num_added += count_writes(saves)
        now, name = self._client.now(), self._context.keys.name
        for save in saves:
            queued = _Queued(save, name(save.ref.group, save.ref.block_hash, save.tenant), now)
            (self._unchecked if save.reused or save.for_one_turn else self._backlog)[save.save_id] = queued
            if save.for_one_turn:
                self._context.background.start(self._mark(queued))
        self._shed(self._backlog.values(), len(self._backlog) - MAX_BACKLOG_PAGES)
        self._stagers.wake()
        if reused := [self._unchecked[save.save_id] for save in saves if save.reused]:
            self._context.background.start(self._check(reused))

    def refuse(self, saves: Sequence[PageSave]) -> None:
        self.num_added += count_writes(saves)
        self._client.counters.add("save_failures", len(saves))
        self._let_go([save.save_id for save in saves])
        self._end(count_writes(saves))

    def give_way(self, save_ids: Sequence[int], pages_wanted: int) -> None:
        if not save_ids:
            return
        waiting = [queued for i in save_ids if (queued := self._backlog.get(i) or self._unchecked.get(i))]
        if waiting and self._client.now() - min(queued.since for queued in waiting) > self._grace_seconds:
            self._shed(waiting, pages_wanted)
        if any(self._client.now() - queued.since > self._grace_seconds for queued in self._in_place.values()):
            # The write cannot be recalled. If it reads a page that was reused, the stored copy fails its check.
            self._client.distrust(queued.name.key for queued in self._in_place.values())
            self._let_go(list(self._in_place))
            self._in_place = {}

    async def catch_up(self) -> None:
        """Wait until as many saves have ended as have been added by now."""
        target = self.num_added
        while self.num_ended < target:
            self._some_ended.clear()
            await self._some_ended.wait()

    async def _check(self, reused: list[_Queued]) -> None:
        """A head that stays hot on this server would otherwise never return to a pool that lost it."""
        try:
            found = await self._client.contains([queued.name.key for queued in reused])
        except StoreError:
            found = [True] * len(reused)
        for queued, is_stored in zip(reused, found, strict=True):
            if not is_stored and queued.save.save_id in self._unchecked:
                self._backlog[queued.save.save_id] = self._unchecked.pop(queued.save.save_id)
        self._drop([queued for queued in reused if queued.save.save_id in self._unchecked])
        self._stagers.wake()

    async def _mark(self, queued: _Queued) -> None:
        """The mark goes first, so that a pin which finds the snapshot also finds the mark to remove.

        For the same reason, a snapshot that is stored already gets none.
        """
        save, context, is_stored = queued.save, self._context, True
        with suppress(StoreError):
            [is_stored] = await self._client.contains([queued.name.key])
        if is_stored or save.save_id not in self._unchecked:
            self._end(1)
        else:
            name = context.keys.name(save.ref.group, mark_of(save.ref.block_hash), save.tenant)
            [cell] = await context.staging.take(1)
            await context.background.copy(lambda: context.mover.make_empty(cell, checksum_seed(name.key)))
            self._queue_writes([_to_write(queued._replace(name=name), cell)])
        if self._unchecked.pop(save.save_id, None):
            self._backlog[save.save_id] = queued
            self._stagers.wake()

    async def _stage(self) -> None:
        while self._backlog:
            if not self._client.breakers.index_is_up:
                self._shed(self._backlog.values(), len(self._backlog))
                return
            cells = await self._context.staging.take(min(len(self._backlog), self._batch_size))
            batch = [self._backlog.pop(save_id) for save_id in list(islice(self._backlog, len(cells)))]
            try:
                staged = await self._copy_out(await self._write_in_place(batch), cells)
            except Exception:  # the pages must still be let go
                log.exception("staging pages failed")
                staged = []
            self._let_go([queued.save.save_id for queued in batch])
            self._context.staging.give_back(cells[len(staged) :])
            self._end(len(batch) - len(staged))
            self._queue_writes(staged)

    def _queue_writes(self, staged: list[PageWrite]) -> None:
        self._staged += staged
        self._client.pending_writes.add(staged)
        self._writers.wake()

    async def _write_in_place(self, batch: list[_Queued]) -> list[_Queued]:
        """One try, straight from the KV pages. Gives those that have to wait for room, which they do in staging."""
        if not self._context.in_place:
            return batch
        await self._copy_out(batch, None)
        pages = [_to_write(queued, self._context.address(queued.save.ref.page)) for queued in batch]
        self._in_place = {queued.save.save_id: queued for queued in batch}
        try:
            keys = {page.key for page in await self._try_write(pages, self._client.timeout)}
        except StoreError as error:
            self._give_up(len(pages), str(error))
            keys = set()
        still_held, self._in_place = self._in_place, {}
        return [queued for queued in still_held.values() if queued.name.key in keys]

    async def _copy_out(self, batch: list[_Queued], cells: list[int] | None) -> list[PageWrite]:
        if not batch:
            return []
        refs, seeds = [queued.save.ref for queued in batch], [checksum_seed(queued.name.key) for queued in batch]
        targets = cells and cells[: len(batch)]
        with self._client.counters.timing("stage"):
            await self._context.background.copy(lambda: self._context.mover.save(refs, seeds, targets))
        return [_to_write(queued, cell) for queued, cell in zip(batch, cells or (), strict=False)]

    async def _write(self) -> None:
        while self._staged:
            pages = [self._staged.popleft() for _ in range(min(len(self._staged), self._batch_size))]
            if self._staged:
                self._writers.wake()
            try:
                await self._write_patiently(pages)
            except StoreError as error:
                self._give_up(len(pages), str(error))
                self._context.staging.set_aside(page.address for page in pages)
            else:
                self._context.staging.give_back(page.address for page in pages)
            self._client.pending_writes.remove(pages)
            self._end(len(pages))

    async def _write_patiently(self, pages: list[PageWrite]) -> None:
        timeout = max(_WRITE_SECONDS * ceil_div(len(pages), self._context.pages_per_call), self._client.timeout)
        patience_ends = self._client.now() + self._room_seconds
        while refused := await self._try_write(pages, timeout):
            if len(refused) < len(pages):  # each refusal makes the pool evict only a little
                pages, patience_ends = list(refused), self._client.now() + self._room_seconds
            if self._client.now() > patience_ends:
                if Write.NO_ROOM in refused.values():
                    self._give_up(len(pages), "the pool has no room")
                else:  # a dead writer holds only these keys, so the pages that wait are still worth saving
                    self._client.counters.add("save_failures", len(pages))
                return
            await asyncio.sleep(_RETRY_PAUSE_SECONDS)

    async def _try_write(self, pages: list[PageWrite], timeout: float) -> dict[PageWrite, Write]:
        """Gives the pages that are worth another try."""
        began = self._client.now()
        try:
            with self._client.counters.timing("write"):
                results = await self._client.write(pages, timeout)
        finally:
            self._resize_batches(len(pages), self._client.now() - began)
        self._context.count("saved", results.count(Write.DONE))
        self._client.counters.add("save_failures", results.count(Write.FAILED))
        self._client.counters.add("pages_shed", results.count(Write.DECLINED))
        return {page: result for page, result in zip(pages, results, strict=True) if result in _PASSING}

    def _resize_batches(self, num_pages: int, seconds: float) -> None:
        if seconds > _QUICK_WRITE_SECONDS:
            self._batch_size = self._context.pages_per_call
        elif num_pages == self._batch_size:  # a few pages are quick over any link
            self._batch_size = min(2 * num_pages, self._large_batch)

    def _give_up(self, num_pages: int, reason: str) -> None:
        """The pages that wait would fare no better, and most are tails of the ones just lost."""
        if self._client.now() >= self._next_warning:
            self._next_warning = self._client.now() + _WARNING_SECONDS
            log.warning("pages are not being saved: %s", reason)
        self._client.counters.add("save_failures", num_pages + len(self._staged))
        self._context.staging.give_back(page.address for page in self._staged)
        self._end(len(self._staged))
        self._client.pending_writes.remove(self._staged)
        self._staged.clear()
        self._shed(self._backlog.values(), len(self._backlog))

    def _shed(self, candidates: Iterable[_Queued], count: int) -> None:
        if count > 0:
            victims = sorted(candidates, key=_worth)[:count]
            self._client.counters.add("pages_shed", len(victims))
            self._drop(victims)

    def _drop(self, victims: list[_Queued]) -> None:
        for victim in victims:
            self._backlog.pop(victim.save.save_id, None)
            self._unchecked.pop(victim.save.save_id, None)
        self._let_go([victim.save.save_id for victim in victims])
        self._end(len(victims))

    def _end(self, count: int) -> None:
        self.num_ended += count
        self._some_ended.set()


def _worth(queued: _Queued) -> tuple[int, int]:
    """Least first: pages that are probably stored, old sliding windows from the oldest on, then tails."""
    save = queued.save
    return (0, 0) if save.reused else (1, save.ref.block) if save.expendable else (2, -save.ref.block)


def _to_write(queued: _Queued, address: int) -> PageWrite:
    save, (key, block_id) = queued.save, queued.name
    return PageWrite(key, block_id, address, save.priority, save.ref.block, save.begun_at, save.tenant)


class _BoundedWorkers:
    """Up to `size` tasks that each work until a queue is empty."""

    def __init__(self, context: TransferContext, size: int, work: Callable[[], Coroutine[None, None, None]]) -> None:
        self._background, self._idle, self._work = context.background, size, work

    def wake(self) -> None:
        if self._idle:
            self._idle -= 1
            self._background.start(self._run())

    async def _run(self) -> None:
        try:
            await self._work()
        finally:
            self._idle += 1
