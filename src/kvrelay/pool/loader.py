"""Brings a prefix from the store into its pages. Whatever happens, it ends on time and says what arrived."""

import asyncio
import logging
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from kvrelay.connector import LoadReport, PageRef, PrefixLoad
from kvrelay.core.request import Source
from kvrelay.pool.keys import checksum_seed
from kvrelay.pool.route import Route
from kvrelay.pool.stores.protocol import Location, Read, StoreError

log = logging.getLogger(__name__)


class _Page(NamedTuple):
    ref: PageRef
    key: str
    location: Location


@dataclass(slots=True)
class _Progress:
    batches: deque[tuple[PageRef, ...]]
    deadline: float
    arrived: set[PageRef] = field(default_factory=set)
    sources: dict[int, Source] = field(default_factory=dict)
    unsafe_pages: list[int] = field(default_factory=list)
    rejected: list[str] = field(default_factory=list)
    is_store_at_fault: bool = False

    def stop(self, *, store_at_fault: bool) -> None:
        """Begin no further batch: what lies behind a missing page is of no use."""
        self.batches.clear()
        self.is_store_at_fault |= store_at_fault


class Loader:
    def __init__(self, route: Route, lanes: int, batch_size: int) -> None:
        self._route, self._client = route, route.client
        self._lanes, self._batch_size = lanes, batch_size
        self._may_expose = route.layout.num_spare_pages if route.in_place else 0
        """KV pages that reads may be aimed at. A read that fails keeps its pages, so each needs a spare."""
        self._num_lost_pages = 0

    @property
    def num_quarantined(self) -> int:
        return self._num_lost_pages + self._route.staging.num_set_aside

    async def load(self, load: PrefixLoad) -> LoadReport:
        batches = deque(load.pages[i : i + self._batch_size] for i in range(0, len(load.pages), self._batch_size))
        progress = _Progress(batches, self._client.now() + self._client.timeout + load.recompute_seconds)
        await asyncio.gather(*(self._lane(progress) for _ in range(self._lanes)))
        self._route.count("loaded", len(progress.arrived))
        if len(progress.arrived) < len(load.pages):
            await self._clean_up(load, progress)
        return load.report(progress.arrived, sources=progress.sources, unsafe_pages=progress.unsafe_pages)

    async def _lane(self, progress: _Progress) -> None:
        """Lanes overlap one batch's lookup and check with another's copy."""
        try:
            while progress.batches:
                await self._fetch(progress.batches.popleft(), progress)
        except (StoreError, TimeoutError):
            progress.stop(store_at_fault=False)
        except Exception:  # the load must still be reported, or it would hold its pages for ever
            log.exception("a load failed")
            progress.stop(store_at_fault=False)

    async def _fetch(self, refs: Sequence[PageRef], progress: _Progress) -> None:
        pages = await self._locate(refs, progress)
        if near := [page for page in pages if page.location.address is not None]:
            good = await self._verify(near, [page.location.address or 0 for page in near], progress)
            self._client.figures.add("pages_read_directly", good)
        far = [page for page in pages if page.location.address is None]
        for peer, run in groupby(sorted(far, key=_peer), _peer):
            left = list(run)
            while left and self._client.breakers.allows(peer):
                del left[: await self._read(peer, left[: self._route.pages_per_call], progress)]
            if left:
                progress.stop(store_at_fault=True)

    async def _locate(self, refs: Sequence[PageRef], progress: _Progress) -> list[_Page]:
        """The pages that are there, up to the first that is not."""
        keys = [self._route.keys.key(ref.group, ref.block_hash) for ref in refs]
        with self._client.figures.timing("lookup"):
            locations = await self._client.locate(keys, self._time_left(progress))
        pages = []
        for ref, key, location in zip(refs, keys, locations, strict=True):
            if location is None:
                progress.stop(store_at_fault=False)
                break
            if location.size != self._route.layout.spec.page_bytes:
                self._reject(key, progress)
                break
            pages.append(_Page(ref, key, location))
        return pages

    async def _read(self, peer: str, pages: list[_Page], progress: _Progress) -> int:
        """Get some leading pages through the store's own transport, and say how many were dealt with."""
        if self._may_expose:
            return await self._read_in_place(peer, pages[: self._may_expose], progress)
        staging = self._route.staging
        async with asyncio.timeout_at(progress.deadline):
            cells = await staging.take(len(pages))
        failed: set[int] = set()
        try:
            done, failed = await self._get(peer, pages[: len(cells)], cells, progress)
            await self._verify([pages[i] for i in done], [cells[i] for i in done], progress)
        finally:
            staging.set_aside(cell for i, cell in enumerate(cells) if i in failed)
            staging.give_back(cell for i, cell in enumerate(cells) if i not in failed)
        return len(cells)

    async def _read_in_place(self, peer: str, pages: list[_Page], progress: _Progress) -> int:
        self._may_expose -= len(pages)
        failed: set[int] = set()
        try:
            done, failed = await self._get(peer, pages, [self._route.address(p.ref.page) for p in pages], progress)
        finally:
            self._may_expose += len(pages) - len(failed)
        self._num_lost_pages += len(failed)
        progress.unsafe_pages += [pages[i].ref.page for i in failed]
        await self._verify([pages[i] for i in done], None, progress)
        return len(pages)

    async def _get(
        self, peer: str, pages: list[_Page], addresses: list[int], progress: _Progress
    ) -> tuple[list[int], set[int]]:
        """The indices that were read, and those whose buffers may still be written to."""
        with self._client.figures.timing("read"):
            results = await self._client.read(peer, [page.key for page in pages], addresses, self._time_left(progress))
        for page, result in zip(pages, results, strict=True):
            if result is Read.WRONG_SIZE:
                self._reject(page.key, progress)
            elif result is not Read.DONE:
                progress.stop(store_at_fault=True)
        done = [i for i, result in enumerate(results) if result is Read.DONE]
        return done, {i for i, result in enumerate(results) if result is Read.FAILED}

    async def _verify(self, pages: list[_Page], sources: list[int] | None, progress: _Progress) -> int:
        """Never abandoned, as it writes to the pages. Gives the number that passed."""
        if not pages:
            return 0
        targets, seeds = [page.ref.page for page in pages], [checksum_seed(page.key) for page in pages]
        with self._client.figures.timing("verify"):
            passed = await self._route.background.copy(lambda: self._route.mover.load(targets, seeds, sources))
        for page, is_good in zip(pages, passed, strict=True):
            if not is_good:
                self._reject(page.key, progress)
                continue
            progress.arrived.add(page.ref)
            if progress.sources.get(page.ref.block) != "disk":  # a block is credited to its slowest page
                progress.sources[page.ref.block] = page.location.source
        return sum(passed)

    def _reject(self, key: str, progress: _Progress) -> None:
        self._client.figures.add("pages_rejected")
        progress.rejected.append(key)
        progress.stop(store_at_fault=True)

    async def _clean_up(self, load: PrefixLoad, progress: _Progress) -> None:
        self._client.figures.add("load_failures")
        if progress.is_store_at_fault:
            lacking = (ref for ref in load.pages if ref not in progress.arrived)
            self._client.distrust(self._route.keys.key(ref.group, ref.block_hash) for ref in lacking)
        if progress.rejected:
            log.warning("%d stored pages failed their check, and are removed", len(progress.rejected))
            with suppress(StoreError, TimeoutError):
                await self._client.remove(progress.rejected, self._time_left(progress))

    def _time_left(self, progress: _Progress) -> float:
        left = progress.deadline - self._client.now()
        if left <= 0:
            raise TimeoutError
        return min(left, self._client.timeout)


def _peer(page: _Page) -> str:
    return page.location.peer
