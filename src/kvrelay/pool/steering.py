"""The pool's part of a steering call. Any thread may start one, and its future gives a `Refusal` if it fails."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple, TypeVar

from kvrelay.core.hashing import digest
from kvrelay.core.request import Source
from kvrelay.core.steering import Refusal
from kvrelay.pool.background import IndexCall
from kvrelay.pool.connection import Connection
from kvrelay.pool.inspection import Deletion
from kvrelay.pool.lookups import first_pages, rest_of_snapshots
from kvrelay.pool.pins import OverQuota
from kvrelay.pool.stores.base import StoreError
from kvrelay.pool.superseded import marks_of, unmark

T = TypeVar("T")
Found = dict[tuple[int, int], Source]
"""By (layer group, block)."""


class Prefix(NamedTuple):
    hashes: Sequence[bytes]
    tenant: str | None


class PoolSteering:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._client, self._keys = connection, connection.client, connection.keys
        self._spec, self._pins = connection.context.spec, connection.pins
        self._turn = asyncio.Lock()
        self.can_pin = connection.pins is not None

    def look_up(self, prefix: Prefix) -> Future[Found | Refusal]:
        return self._start(self._look_up(prefix))

    def pin(self, name: bytes, prefix: Prefix, seconds: float) -> Future[int | Refusal]:
        """Pins the longest prefix that the pool has, and gives its length in tokens."""
        return self._start(self._pin(self._name(name), prefix, seconds))

    def release(self, name: bytes, prefix: Prefix) -> Future[int | Refusal]:
        """Gives the number of pages that the pin held."""
        return self._start(self._release(self._name(name), prefix))

    def delete_prefix(self, prefix: Prefix) -> Future[list[Deletion] | Refusal]:
        return self._start(self._delete_prefix(prefix))

    def delete_tenant(self, tenant: str) -> Future[list[Deletion] | Refusal]:
        return self._start(self._delete_tenant(tenant))

    def _start(self, work: Coroutine[Any, Any, T]) -> Future[T | Refusal]:
        async def or_refusal() -> T | Refusal:
            try:
                return await work
            except OverQuota as error:
                return Refusal("over_quota", str(error))
            except Exception as error:  # whatever a store's library throws must cost the call, not the engine
                return Refusal("unavailable", f"the pool did not carry the call out: {error}")

        return self._connection.background.start(or_refusal())

    async def _look_up(self, prefix: Prefix) -> Found:
        """What a request could load, which is nothing while the pool is out of use."""
        return await self._find(prefix) if self._connection.config.loads and self._client.breakers.index_is_up else {}

    async def _pin(self, name: str, prefix: Prefix, seconds: float) -> int:
        found, spec, size = await self._find(prefix), self._spec, self._spec.tokens_per_block
        longest_in_pool = partial(spec.longest_prefix, has_page=lambda *page: found.get(page) == "pool")
        end = longest_in_pool(len(prefix.hashes) * size)
        needed = [(group, block) for group in self._groups for block in spec.needed_blocks(group, end)]
        if end and spec.state_groups:  # a next turn that drops the reply resumes at the snapshot before the last
            earlier = longest_in_pool(end - size)
            needed += [(group, block) for group in spec.state_groups for block in spec.needed_blocks(group, earlier)]
        assert self._pins is not None
        pin = name, self._keys_of(prefix, needed), seconds, self._connection.pin_quota()
        pinned = await self._in_turn(partial(self._pins.pin, *pin))
        pages = [(group, prefix.hashes[block]) for group, block in needed]
        await unmark(self._client, self._keys, spec, pages, prefix.tenant)
        return spec.longest_prefix(end, lambda group, block: pinned.issuperset(self._keys_of(prefix, [(group, block)])))

    async def _release(self, name: str, prefix: Prefix) -> int:
        assert self._pins is not None
        return await self._in_turn(
            partial(self._pins.release, name, self._keys.on_all_ranks(self._pages(prefix.hashes), prefix.tenant))
        )

    async def _delete_prefix(self, prefix: Prefix) -> list[Deletion]:
        if not self._client.breakers.index_is_up:
            raise StoreError("it is out of use")
        pages = self._pages(prefix.hashes)
        keys = self._keys.at_all_sizes(pages + marks_of(self._spec, pages), prefix.tenant)
        if not await self._client.pending_writes.wait_for(keys, self._client.timeout):
            raise StoreError("some of these pages are still being saved; try again")
        return [await self._in_turn(partial(each.delete_pages, keys)) for each in self._connection.levels]

    async def _delete_tenant(self, tenant: str) -> list[Deletion]:
        return [await self._in_turn(partial(each.delete_tenant, tenant)) for each in self._connection.levels]

    async def _find(self, prefix: Prefix) -> Found:
        blocks = range(len(prefix.hashes))
        found = await self._locate(prefix, first_pages(self._spec, blocks))
        return found | await self._locate(prefix, rest_of_snapshots(self._spec, blocks, frozenset(found)))

    async def _locate(self, prefix: Prefix, pages: list[tuple[int, int]]) -> Found:
        if not pages:
            return {}
        keys, ranks = self._keys_of(prefix, pages), self._keys.size
        await self._client.pending_writes.wait_for(keys, self._client.timeout)
        async with self._client.lookup_turns:
            places = await self._client.locate(keys, self._client.timeout)
        by_page = (places[first : first + ranks] for first in range(0, len(places), ranks))
        return {page: each[0].source for page, each in zip(pages, by_page, strict=True) if each[0] and all(each)}

    def _keys_of(self, prefix: Prefix, pages: Iterable[tuple[int, int]]) -> list[str]:
        return self._keys.on_all_ranks([(group, prefix.hashes[block]) for group, block in pages], prefix.tenant)

    @property
    def _groups(self) -> range:
        return range(len(self._spec.groups))

    def _pages(self, hashes: Sequence[bytes]) -> list[tuple[int, bytes]]:
        return [(group, each) for each in hashes for group in self._groups]

    def _name(self, name: bytes) -> str:
        """Its own for each model."""
        return digest(pin=self._keys.whole(0, name)).hex()

    async def _in_turn(self, call: Callable[[], T]) -> T:
        """On one thread at a time. A deletion may take long, but each of its waits for the store has a deadline."""
        async with self._turn:
            return await self._connection.background.call_store(IndexCall(call))
