"""A store that cannot hang: every call has a deadline, and a failing store is no longer called."""

import asyncio
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from kvrelay.core.eviction import Priority
from kvrelay.pool.background import MAX_DATA_CALLS, MAX_INDEX_CALLS, Background, IndexCall
from kvrelay.pool.breaker import Breakers
from kvrelay.pool.counters import Counters
from kvrelay.pool.stores.base import FindMapped, Location, Mapped, PageWrite, Read, Store, StoreError, Unwritable, Write

log = logging.getLogger(__name__)

T = TypeVar("T")

_PROBE_SECONDS = 0.5
_PROBE_KEY = "kvrelay-probe"
_MAX_DISTRUSTED = 1 << 16
_MAX_WRITES = 4
_MAX_LOOKUPS, _MAX_RENEWALS = 4, 2
_BLAME_AFTER = 0.9
"""The share of the timeout that a call must itself have had, for its lateness to count against the store."""


class OutOfTime(StoreError):
    """The caller's own deadline came first, or the call was long in our queue. The store is not to blame."""


class PendingWrites:
    """The keys of pages that have left the cache, and are not in the store yet."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self._some_ended = asyncio.Event()

    def add(self, pages: Iterable[PageWrite]) -> None:
        for page in pages:
            self._counts[page.key] = self._counts.get(page.key, 0) + 1

    def remove(self, pages: Iterable[PageWrite]) -> None:
        for page in pages:
            if (count := self._counts.pop(page.key, 0)) > 1:
                self._counts[page.key] = count - 1
        self._some_ended.set()

    async def wait_for(self, keys: Sequence[str], timeout: float) -> bool:
        """Gives whether none of them is pending any more."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not self._counts.keys().isdisjoint(keys):
                    self._some_ended.clear()
                    await self._some_ended.wait()
            return True
        return False


class StoreClient:
    def __init__(self, store: Store, background: Background, page_bytes: int, timeout: float) -> None:
        self._store, self._background, self._page_bytes = store, background, page_bytes
        self.timeout = timeout
        self.now = background.loop.time
        self.counters = Counters(self.now)
        self.breakers = Breakers(self.counters, self.now)
        self.pending_writes = PendingWrites()
        self._index_calls = asyncio.Semaphore(MAX_INDEX_CALLS)
        self.lookup_turns, self.renewal_turns = asyncio.Semaphore(_MAX_LOOKUPS), asyncio.Semaphore(_MAX_RENEWALS)
        """Work that comes in bursts queues here, before its deadline begins, and leaves threads for loads."""
        self._reads = asyncio.Semaphore(MAX_DATA_CALLS - _MAX_WRITES)
        self._writes = asyncio.Semaphore(_MAX_WRITES)
        self._distrusted: dict[str, None] = {}
        self._is_closed = False
        self.calls_in_progress: dict[asyncio.Future[Any], tuple[asyncio.Semaphore, float]] = {}

    @property
    def index_lag(self) -> float:
        """How long the index has owed its oldest answer. May be read from any thread."""
        for threads, began in list(self.calls_in_progress.values()):  # oldest first
            if threads is self._index_calls:
                return self.now() - began
        return 0

    async def contains(self, keys: Sequence[str]) -> list[bool]:
        return await self._ask_index(lambda: self._store.contains(keys), self.timeout)

    async def find(self, find_mapped: FindMapped, keys: Sequence[str]) -> tuple[list[bool], Mapped]:
        """As `contains`, and also where the pages are that can be read in place."""

        def call() -> tuple[list[bool], Mapped]:
            mapped = find_mapped(keys, self._page_bytes)
            others = [key for key, address in zip(keys, mapped.addresses, strict=True) if not address]
            found = iter(self._store.contains(others) if others else ())
            return [address != 0 or next(found) for address in mapped.addresses], mapped

        return await self._ask_index(call, self.timeout)

    async def locate(self, keys: Sequence[str], timeout: float) -> list[Location | None]:
        return await self._ask_index(lambda: self._store.locate(keys), timeout)

    async def remove(self, keys: Sequence[str], timeout: float) -> None:
        await self._ask_index(lambda: self._store.remove(keys), timeout)

    async def keep(self, keys: Sequence[str], priority: Priority) -> None:
        await self._ask_index(lambda: self._store.keep(keys, priority), self.timeout)

    async def read(self, peer: str, keys: Sequence[str], addresses: Sequence[int], timeout: float) -> list[Read]:
        try:
            results = await self._call(
                self._reads, lambda: self._store.read(keys, addresses, self._page_bytes), timeout
            )
        except OutOfTime:
            return [Read.FAILED] * len(keys)
        except StoreError:
            results = [Read.FAILED] * len(keys)
        if Read.FAILED in results:
            self.breakers.peer_failed(peer)
        else:
            self.breakers.peer_answered(peer)
        return results

    async def write(self, pages: Sequence[PageWrite], timeout: float) -> list[Write]:
        """On StoreError the pages' memory may still be read."""
        if not (self.breakers.index_is_up and self.breakers.takes_saves):
            return [Write.FAILED] * len(pages)
        # A store ignores a second write of a key, so one whose copy is in doubt has to be removed first.
        if doubtful := [page.key for page in pages if page.key in self._distrusted]:
            for key in doubtful:
                self._distrusted.pop(key, None)
            try:
                await self.remove(doubtful, self.timeout)
            except StoreError:
                self.distrust(doubtful)
                return [Write.FAILED] * len(pages)
        try:
            return await self._call(self._writes, lambda: self._store.write(pages, self._page_bytes), timeout)
        except Unwritable as error:
            self.breakers.saves_failed(str(error))
            return [Write.FAILED] * len(pages)

    def distrust(self, keys: Iterable[str]) -> None:
        """The store lists these but did not deliver. If we compute them, our copies replace the stored ones."""
        self._distrusted.update(dict.fromkeys(keys))
        if len(self._distrusted) > _MAX_DISTRUSTED:
            self._distrusted = dict.fromkeys(list(self._distrusted)[-_MAX_DISTRUSTED // 2 :])

    async def watch(self) -> None:
        """Notices a fault while there is no traffic, and its end while traffic stays away."""
        while True:
            await asyncio.sleep(_PROBE_SECONDS)
            try:
                await self._call(self._index_calls, lambda: self._store.contains([_PROBE_KEY]), self.timeout)
            except OutOfTime:
                pass
            except StoreError as error:
                self.breakers.index_failed(str(error))
            else:
                self.breakers.index_answered()
                await self._probe_saves()

    def close(self) -> bool:
        """Begin no further call. Gives whether the store was answering."""
        self._is_closed = True
        return self.breakers.index_is_up

    async def _probe_saves(self) -> None:
        if not self.breakers.takes_saves:
            with suppress(StoreError):
                await self._call(self._writes, lambda: self._store.write([], self._page_bytes), self.timeout)
                self.breakers.saves_passed()

    async def _ask_index(self, call: Callable[[], T], timeout: float) -> T:
        if not self.breakers.index_is_up:
            raise StoreError("the pool is out of use")
        try:
            return await self._call(self._index_calls, call, timeout)
        except OutOfTime:
            raise
        except StoreError as error:
            self.breakers.index_failed(str(error))
            raise

    async def _call(self, threads: asyncio.Semaphore, call: Callable[[], T], timeout: float) -> T:
        """A call cannot be interrupted. It is abandoned instead, and counts against `threads` until it returns."""

        def ended(job: asyncio.Future[T]) -> None:
            del self.calls_in_progress[job]
            threads.release()
            job.exception()  # nobody else reads it once the call is abandoned

        began = math.inf
        try:
            async with asyncio.timeout(timeout):
                await threads.acquire()
                if self._is_closed:
                    await asyncio.Event().wait()  # until the loop cancels us: this is no fault of the store
                job = self._background.call_store(IndexCall(call) if threads is self._index_calls else call)
                began = self.now()
                self.calls_in_progress[job] = (threads, began)
                job.add_done_callback(ended)
                return await asyncio.shield(job)
        except TimeoutError:
            kind = StoreError if self.now() - began > _BLAME_AFTER * self.timeout else OutOfTime
            raise kind(f"no answer within {timeout * 1000:.0f} ms") from None
        except StoreError:
            raise
        except Exception as error:  # whatever a store's library throws must cost a hit, not the engine
            log.debug("a call to the store failed", exc_info=True)
            raise StoreError(repr(error)) from error
