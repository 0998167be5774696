"""The pool's part of a steering call. Any thread may start one, and its future gives a `Refusal` if it fails."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from kvrelay.core.hashing import digest
from kvrelay.core.request import Source
from kvrelay.core.steering import Refusal
from kvrelay.pool.background import IndexCall
from kvrelay.pool.connection import Connection
from kvrelay.pool.inspection import Deletion
from kvrelay.pool.pins import OverQuota
from kvrelay.pool.stores.base import StoreError

T = TypeVar("T")
Found = dict[tuple[int, int], Source]
"""By (layer group, block)."""


class PoolSteering:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._client, self._keys = connection, connection.client, connection.keys
        self._spec, self._pins = connection.context.spec, connection.pins
        self._turn = asyncio.Lock()
        self.can_pin, self.knows_salts = connection.pins is not None, connection.knows_salts

    def look_up(self, hashes: Sequence[bytes]) -> Future[Found | Refusal]:
        return self._start(self._look_up(hashes))

    def pin(self, name: bytes, hashes: Sequence[bytes], seconds: float) -> Future[int | Refusal]:
        """Pins the longest prefix that the pool has, and gives its length in tokens."""
        return self._start(self._pin(self._name(name), hashes, seconds))

    def release(self, name: bytes, hashes: Sequence[bytes]) -> Future[int | Refusal]:
        """Gives the number of pages that the pin held."""
        return self._start(self._release(self._name(name), hashes))

    def delete_prefix(self, hashes: Sequence[bytes]) -> Future[list[Deletion] | Refusal]:
        return self._start(self._delete_prefix(hashes))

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

    async def _look_up(self, hashes: Sequence[bytes]) -> Found:
        """What a request could load, which is nothing while the pool is out of use."""
        return await self._find(hashes) if self._connection.config.loads and self._client.breakers.index_is_up else {}

    async def _pin(self, name: str, hashes: Sequence[bytes], seconds: float) -> int:
        found, spec = await self._find(hashes), self._spec
        end = spec.longest_prefix(len(hashes) * spec.tokens_per_block, lambda *page: found.get(page) == "pool")
        needed = [(group, hashes[block]) for group in self._groups for block in spec.needed_blocks(group, end)]
        assert self._pins is not None
        pin = name, self._keys.on_all_ranks(needed), seconds, self._connection.pin_quota()
        pinned = await self._in_turn(partial(self._pins.pin, *pin))
        return spec.longest_prefix(
            end, lambda group, block: pinned.issuperset(self._keys.on_all_ranks([(group, hashes[block])]))
        )

    async def _release(self, name: str, hashes: Sequence[bytes]) -> int:
        assert self._pins is not None
        return await self._in_turn(partial(self._pins.release, name, self._keys.on_all_ranks(self._pages(hashes))))

    async def _delete_prefix(self, hashes: Sequence[bytes]) -> list[Deletion]:
        if not self._client.breakers.index_is_up:
            raise StoreError("it is out of use")
        keys = self._keys.at_all_sizes(self._pages(hashes))
        if not await self._client.pending_writes.wait_for(keys, self._client.timeout):
            raise StoreError("some of these pages are still being saved; try again")
        return [await self._in_turn(partial(each.delete_pages, keys)) for each in self._connection.levels]

    async def _delete_tenant(self, tenant: str) -> list[Deletion]:
        return [await self._in_turn(partial(each.delete_tenant, tenant)) for each in self._connection.levels]

    async def _find(self, hashes: Sequence[bytes]) -> Found:
        keys, ranks, groups = self._keys.on_all_ranks(self._pages(hashes)), self._keys.size, len(self._groups)
        await self._client.pending_writes.wait_for(keys, self._client.timeout)
        async with self._client.lookup_turns:
            places = await self._client.locate(keys, self._client.timeout) if keys else []
        by_page = (places[first : first + ranks] for first in range(0, len(places), ranks))
        return {(i % groups, i // groups): each[0].source for i, each in enumerate(by_page) if each[0] and all(each)}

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
