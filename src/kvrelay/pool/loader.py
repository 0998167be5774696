"""Brings a prefix from the store into its pages. Whatever happens, it ends on time and says what arrived."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import compress, pairwise

from kvrelay.connector import PATIENCE_SECONDS, LoadReport, PageRef, PrefixLoad
from kvrelay.core.layout import ceil_div
from kvrelay.core.rate import Rate
from kvrelay.pool.context import TransferContext
from kvrelay.pool.keys import checksum_seed
from kvrelay.pool.load_state import LoadState, Located, StoredPage
from kvrelay.pool.race import Race
from kvrelay.pool.stores.base import Read, StoreError
from kvrelay.system.sizes import MIB

log = logging.getLogger(__name__)

_MAX_PEERS = 1024
_FIRST_READ_BYTES = MIB
_TRIAL_SECONDS = 0.1
"""A peer that has recovered delivers one page within this."""


class Loader:
    def __init__(self, context: TransferContext, lanes: int, batch_size: int, *, is_patient: bool = False) -> None:
        self._context, self._client = context, context.client
        self._lanes, self._batch_size = lanes, batch_size
        self._first_read = max(1, _FIRST_READ_BYTES // context.spec.page_bytes)
        self._link_to = lru_cache(_MAX_PEERS)(lambda peer: Rate())
        self._may_expose = context.in_place.num_spare_pages // context.keys.num_ranks if context.in_place else 0
        """KV pages that reads may be aimed at. One whose read fails on any rank is lost to all, and needs a spare."""
        self._num_lost_pages = 0
        self._trials: dict[str, asyncio.Future[None]] = {}
        self._trial_seconds = self._client.timeout if is_patient else _TRIAL_SECONDS

    @property
    def num_quarantined(self) -> int:
        return self._num_lost_pages + self._context.staging.num_set_aside

    def prepare(self, load: PrefixLoad, located: Located | None = None) -> LoadState:
        if located:  # pages that are read in place outrun any model
            load = replace(load, may_skip=False, may_trim=False)
        race = Race(load, self._context.spec, self._client.now)
        seconds = min(self._client.timeout, PATIENCE_SECONDS / 2) + load.recompute_seconds
        return LoadState(load, race, self._batch_size, self._client.now() + seconds, located)

    async def load(self, state: LoadState) -> LoadReport:
        self._context.background.start(self._copy_whole(state) if state.located else self._run_lanes(state))
        await state.has_ended.wait()
        self._context.count("loaded", len(state.arrived))
        if state.rejected or not (state.is_complete or state.is_skipped):
            await self._clean_up(state)
        return state.report()

    async def _copy_whole(self, state: LoadState) -> None:
        """All of it is queued at once, so the link waits for no thread, and loads end in the order in which they began.

        A small part gets the link going. The lanes share the rest, so one part is checked while the next is copied.
        """
        count = len(state.load.pages)
        first = count if state.by_layer else self._batch_size
        edges = [0, *range(first, count, max(first, ceil_div(count - first, self._lanes))), count]
        await asyncio.gather(*(self._copy_part(state, slice(*part)) for part in pairwise(edges)))
        state.end_lanes()

    async def _copy_part(self, state: LoadState, part: slice) -> None:
        assert state.located is not None
        refs, keys, sources = state.load.pages[part], state.located.keys[part], state.located.addresses[part]

        def copy() -> list[bool]:
            return self._context.mover.load(refs, [*map(checksum_seed, keys)], None if state.by_layer else sources)

        try:
            with self._client.counters.timing("verify"):
                passed = await self._context.background.copy(copy)
        except Exception:  # the load must still be reported, or it would hold its pages for ever
            log.exception("a load failed")
            return
        if state.is_spoiled:
            return
        state.arrived.update(compress(refs, passed))
        self._client.counters.add("pages_loaded_by_layer", state.by_layer * sum(passed))
        self._client.counters.add("pages_read_directly", sum(passed))
        for index in (index for index, is_good in enumerate(passed) if not is_good):
            self._reject(refs[index], keys[index], state)

    async def _run_lanes(self, state: LoadState) -> None:
        await asyncio.gather(*(self._lane(state) for _ in range(self._lanes)))
        await asyncio.gather(*state.checks)
        state.end_lanes()

    async def _lane(self, state: LoadState) -> None:
        """Lanes overlap one batch's lookup and check with another's copy."""
        try:
            while True:
                state.skip_if_lost()
                if pages := state.next_to_read(
                    state.race.pages_for_a_read(self._first_read, self._context.pages_per_call)
                ):
                    await self._read(pages, state)
                elif refs := state.next_to_locate():
                    await self._fetch(refs, state)
                else:
                    return
        except (StoreError, TimeoutError):
            state.stop()
        except Exception:  # the load must still be reported, or it would hold its pages for ever
            log.exception("a load failed")
            state.stop()

    async def _fetch(self, refs: list[PageRef], state: LoadState) -> None:
        """Copy the pages that are on this host, and queue the others for reading."""
        pages = [page for page in await self._locate(refs, state) if state.is_useful(page.ref)]
        if far := [page for page in pages if page.location.address is None]:
            state.race.begin_reading(self._link_to(far[0].location.peer))
            state.queue_reads(far)
        good = await self._verify({page: page.location.address for page in pages if page.location.address}, state)
        self._client.counters.add("pages_read_directly", good)

    async def _locate(self, refs: list[PageRef], state: LoadState) -> list[StoredPage]:
        keys = [self._context.keys.key(ref.group, ref.block_hash, state.load.tenant) for ref in refs]
        with self._client.counters.timing("lookup"):
            locations = await self._client.locate(keys, self._time_left(state))
        pages = []
        for ref, key, location in zip(refs, keys, locations, strict=True):
            if location is None:
                state.lacks(ref, store_at_fault=False)
            elif location.size != self._context.spec.page_bytes:
                self._reject(ref, key, state)
            else:
                pages.append(StoredPage(ref, key, location))
        return pages

    async def _read(self, pages: list[StoredPage], state: LoadState) -> None:
        """Get some of `pages` through the store's own transport, and put the rest back."""
        if not await self._may_read(pages[0], state):
            for page in pages:
                state.lacks(page.ref, store_at_fault=True)
        elif self._may_expose:
            state.queue_reads(pages[self._may_expose :])
            await self._read_in_place(pages[: self._may_expose], state)
        else:
            async with asyncio.timeout_at(state.deadline):
                cells = await self._context.staging.take(len(pages))
            state.queue_reads(pages[len(cells) :])
            await self._read_through_staging(dict(zip(pages, cells, strict=False)), state)

    async def _may_read(self, page: StoredPage, state: LoadState) -> bool:
        """A peer that has failed is first tried with one page, in the background, so no second load waits for it."""
        peer, breakers = page.location.peer, self._client.breakers
        if breakers.is_on_trial(peer):
            if peer not in self._trials:
                self._trials[peer] = asyncio.wrap_future(self._context.background.start(self._try_peer(page)))
                self._trials[peer].add_done_callback(lambda _: self._trials.pop(peer))
            await asyncio.wait([self._trials[peer]], timeout=min(self._trial_seconds, self._time_left(state)))
        return breakers.allows(peer) and not breakers.is_on_trial(peer)

    async def _try_peer(self, page: StoredPage) -> None:
        """The client tells the breaker how the read went."""
        staging, timeout = self._context.staging, self._client.timeout
        with suppress(TimeoutError):
            cells = await asyncio.wait_for(staging.take(1), timeout)
            results = await self._client.read(page.location.peer, [page.key], cells, timeout)
            (staging.set_aside if Read.FAILED in results else staging.give_back)(cells)

    async def _read_through_staging(self, cells: dict[StoredPage, int], state: LoadState) -> None:
        done: list[StoredPage] = []
        failed: list[StoredPage] = []
        try:
            done, failed = await self._get(cells, state)
        finally:
            # The lane reads on meanwhile, since a check may have to wait for the model, and the link need not.
            state.checks.append(asyncio.create_task(self._check({page: cells.pop(page) for page in done}, state)))
            self._context.staging.set_aside([cells.pop(page) for page in failed])
            self._context.staging.give_back(cells.values())

    async def _check(self, cells: dict[StoredPage, int], state: LoadState) -> None:
        try:
            await self._verify(cells, state)
        except Exception:
            log.exception("checking pages failed")
            state.stop()
        finally:
            self._context.staging.give_back(cells.values())

    async def _read_in_place(self, pages: list[StoredPage], state: LoadState) -> None:
        claimed = state.race.claim(page.ref for page in pages)
        targets = {page: self._context.address(page.ref.page) for page in pages if page.ref in claimed}
        self._may_expose -= len(targets)
        failed: list[StoredPage] = []
        try:
            done, failed = await self._get(targets, state)
        finally:
            self._may_expose += len(targets) - len(failed)
        self._num_lost_pages += len(failed)
        state.unsafe_pages += [page.ref.page for page in failed]
        state.race.written(page.ref for page in targets if page not in failed)
        await self._verify(dict.fromkeys(done, 0), state)
        state.end_if_done()

    async def _get(self, targets: dict[StoredPage, int], state: LoadState) -> tuple[list[StoredPage], list[StoredPage]]:
        """The pages that were read, and those whose targets may still be written to."""
        if not targets:
            return [], []
        peer, keys = next(iter(targets)).location.peer, [page.key for page in targets]
        with self._client.counters.timing("read"):
            codes = await self._client.read(peer, keys, list(targets.values()), self._time_left(state))
        results = dict(zip(targets, codes, strict=True))
        for page, result in results.items():
            if result is Read.WRONG_SIZE:
                self._reject(page.ref, page.key, state)
            elif result is not Read.DONE:
                # A read that only ran into the load's own deadline says nothing against the stored page.
                state.lacks(page.ref, store_at_fault=not self._client.breakers.allows(peer))
        state.race.count_read(codes.count(Read.DONE))
        return [p for p in results if results[p] is Read.DONE], [p for p in results if results[p] is Read.FAILED]

    async def _verify(self, sources: dict[StoredPage, int], state: LoadState) -> int:
        """Copy from `sources`, unless they are 0, and check. Never abandoned. Gives the number that passed."""
        claimed = state.race.claim(page.ref for page in sources)
        pages = [page for page in sources if page.ref in claimed]
        if not pages:
            return 0
        targets, seeds = [page.ref for page in pages], [checksum_seed(page.key) for page in pages]
        addresses = [sources[page] for page in pages] if sources[pages[0]] else None
        with self._client.counters.timing("verify"):
            passed = await self._context.background.copy(lambda: self._context.mover.load(targets, seeds, addresses))
        state.race.written(claimed)
        for page, is_good in zip(pages, passed, strict=True):
            if is_good:
                state.add(page)
            else:
                self._reject(page.ref, page.key, state)
        state.end_if_done()
        return sum(passed)

    def _reject(self, ref: PageRef, key: str, state: LoadState) -> None:
        self._client.counters.add("pages_rejected")
        state.rejected.append(key)
        state.lacks(ref, store_at_fault=True)

    async def _clean_up(self, state: LoadState) -> None:
        self._client.counters.add("load_failures")
        if state.is_store_at_fault:
            lacking = (ref for ref in state.load.pages if ref not in state.arrived)
            self._client.distrust(
                self._context.keys.key(ref.group, ref.block_hash, state.load.tenant) for ref in lacking
            )
        if state.rejected:
            log.warning("%d stored pages failed their check, and are removed", len(state.rejected))
            with suppress(StoreError, TimeoutError):
                await self._client.remove(state.rejected, self._time_left(state))

    def _time_left(self, state: LoadState) -> float:
        left = state.deadline - self._client.now()
        if left <= 0:
            raise TimeoutError
        return min(left, self._client.timeout)
