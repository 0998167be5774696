"""Asks the store which of a request's pages it has, without making the scheduler wait."""

import logging
import math
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import compress

from kvrelay.connector import CacheSpec, ConnectorRequest, PageRef
from kvrelay.pool.connection import Connection
from kvrelay.pool.load_state import Located
from kvrelay.pool.stores.base import StoreError

log = logging.getLogger(__name__)

_WARNING_SECONDS = 60.0
RENEW_SECONDS = 0.5
"""A lookup leases what it finds, and that lease is the reservation. It is renewed while the request waits."""
FRESH_SECONDS = 1.0
"""The lease. After it an answer is asked for again, since pages may have come or gone."""

_MAX_SNAPSHOTS = 4
"""Of the snapshots on a prefix, only the last few are asked about in full."""

Stored = frozenset[tuple[int, int]]
"""(layer group, block)"""


@dataclass(slots=True)
class _Lookup:
    attempt: int
    start: int
    asked_at: float = 0.0
    pending: Future[tuple[Stored, Located | None]] | None = None
    stored: Stored | None = None
    stored_at: float = 0.0
    """When `stored` was asked for."""
    is_overdue: bool = False
    is_counted: bool = False
    is_hit: bool = False
    located: Located | None = None
    """Of all that was asked about, if every stored page can be read in place. Others have the address 0."""


class Lookups:
    """Lives on the engine's thread, with one entry for each request."""

    def __init__(self, connection: Connection, *, locates: bool = False) -> None:
        self._client, self._keys, self._background = connection.client, connection.keys, connection.background
        self._wake, self._waits_for_writes = connection.context.wake, connection.config.wait_for_pool
        is_simple = connection.keys.num_ranks == 1 and not connection.context.spec.state_groups
        self._find_mapped = connection.find_mapped if locates and is_simple else None
        self._next_warning = -math.inf
        self._lookups: dict[int, _Lookup] = {}

    def __len__(self) -> int:
        return len(self._lookups)

    def stored(self, request: ConnectorRequest, start: int) -> Stored | None:
        """A fresh answer, or None until there is one.

        One that has just come is used however old it is, or none would be while each step outlasts a lease.
        """
        now, lookup = self._client.now(), self._lookups.get(request.request_id)
        if lookup is None or lookup.attempt != request.attempt:
            lookup = self._begin(request, _Lookup(request.attempt, start))
        elif start < lookup.start:  # its local hit is being evicted while it waits, so ask about all of it
            lookup = self._begin(request, _Lookup(request.attempt, 0, is_counted=True, is_hit=lookup.is_hit))
        if lookup.pending and lookup.pending.done():
            lookup.stored, lookup.located = lookup.pending.result()
            lookup.stored_at, lookup.pending = lookup.asked_at, None
        elif now - lookup.stored_at > FRESH_SECONDS:
            lookup.stored = None
        if lookup.pending is None and now - lookup.asked_at > RENEW_SECONDS:
            self._begin(request, lookup)
        return lookup.stored

    def is_overdue(self, request: ConnectorRequest, seconds: float) -> bool:
        """Whether the index has stalled for this long, or the answer has also spent the timeout waiting for a turn."""
        lookup, client = self._lookups[request.request_id], self._client
        lookup.is_overdue = client.index_lag >= seconds or client.now() - lookup.asked_at > max(seconds, client.timeout)
        return lookup.is_overdue

    def is_located(self, request: ConnectorRequest) -> bool:
        """Whether every stored page of a request that has its answer can be read in place."""
        return self._lookups[request.request_id].located is not None

    def located(self, request: ConnectorRequest, refs: Sequence[PageRef]) -> Located | None:
        """Where these stored pages are, if all can be read in place."""
        lookup = self._lookups.get(request.request_id)
        if not (lookup and lookup.located and refs):
            return None
        first, groups, found = lookup.start // request.spec.tokens_per_block, len(request.spec.groups), lookup.located
        places = [(ref.block - first) * groups + ref.group for ref in refs]
        return Located([found.keys[at] for at in places], [found.addresses[at] for at in places], found.anchor)

    def forget(self, request: ConnectorRequest) -> None:
        self._lookups.pop(request.request_id, None)

    def _begin(self, request: ConnectorRequest, lookup: _Lookup) -> _Lookup:
        self._lookups[request.request_id], lookup.located = lookup, None  # addresses are not used once they are old
        lookup.asked_at, lookup.pending = self._client.now(), self._background.start(self._ask(request, lookup))
        lookup.pending.add_done_callback(lambda _: self._wake())
        return lookup

    async def _ask(self, request: ConnectorRequest, lookup: _Lookup) -> tuple[Stored, Located | None]:
        spec, counters = request.spec, self._client.counters
        blocks = range(lookup.start // spec.tokens_per_block, spec.blocks_for(request.max_tokens))
        pages = first_pages(spec, blocks)
        keys = self._keys_of(request, pages)
        await self._wait_for_writes(keys)
        try:
            async with self._client.lookup_turns:
                if self._lookups.get(request.request_id) is not lookup:  # nobody waits for it any more
                    return self._skip(lookup), None
                with counters.timing("lookup"):
                    stored, located = await self._find(pages, keys)
                    if rest := rest_of_snapshots(spec, blocks, stored):
                        await self._wait_for_writes(keys := self._keys_of(request, rest))
                        stored |= (await self._find(rest, keys))[0]
        except StoreError:
            counters.add("lookup_failures")
            return frozenset(), None
        if not lookup.is_hit:
            is_whole = len(stored) == len(pages) and not spec.state_groups
            end = request.max_tokens if is_whole else _end(spec, request.max_tokens, blocks, stored)
            lookup.is_hit = end > lookup.start
            counters.add("hits", lookup.is_hit)
            if not lookup.is_counted:
                lookup.is_counted = True
                counters.add("lookups")
                kv_end = _end(spec.without_state, request.max_tokens, blocks, stored) if spec.state_groups else end
                counters.add("holes", not is_whole and _has_hole(stored, spec.blocks_for(kv_end)))
        return stored, located

    async def _wait_for_writes(self, keys: list[str]) -> None:
        if self._waits_for_writes:
            await self._client.pending_writes.wait_for(keys, self._client.timeout)

    def _keys_of(self, request: ConnectorRequest, pages: list[tuple[int, int]]) -> list[str]:
        return self._keys.on_all_ranks([(group, request.block_hashes[block]) for group, block in pages], request.tenant)

    async def _find(self, pages: list[tuple[int, int]], keys: list[str]) -> tuple[Stored, Located | None]:
        if self._find_mapped:
            found, (addresses, anchor) = await self._client.find(self._find_mapped, keys)
            is_all_mapped = found.count(False) == addresses.count(0)
            return frozenset(compress(pages, found)), Located(keys, addresses, anchor) if is_all_mapped else None
        found = await self._client.contains(keys)
        if (size := self._keys.size) > 1:
            found = [all(found[first : first + size]) for first in range(0, len(found), size)]
        return frozenset(compress(pages, found)), None

    def _skip(self, lookup: _Lookup) -> Stored:
        if lookup.is_overdue:
            self._client.counters.add("lookup_failures")
            if self._client.breakers.index_is_up and self._client.now() >= self._next_warning:
                self._next_warning = self._client.now() + _WARNING_SECONDS
                log.warning("the pool is too slow for this many lookups, so some prompts are computed without one")
        return frozenset()


def first_pages(spec: CacheSpec, blocks: range) -> list[tuple[int, int]]:
    """Few blocks have a snapshot, so its first page stands for all until that is found."""
    groups = [*spec.attention_groups, *spec.state_groups[:1]]
    return [(group, block) for block in blocks for group in groups]


def rest_of_snapshots(spec: CacheSpec, blocks: range, stored: Stored) -> list[tuple[int, int]]:
    others = spec.state_groups[1:]
    begun = [block for block in blocks if (others.start - 1, block) in stored] if others else []
    return [(group, block) for block in begun[-_MAX_SNAPSHOTS:] for group in others]


def _end(spec: CacheSpec, max_tokens: int, asked: range, stored: Stored) -> int:
    return spec.longest_prefix(max_tokens, lambda group, block: block < asked.start or (group, block) in stored)


def _has_hole(stored: Stored, usable_blocks: int) -> bool:
    """Whether anything is stored beyond the first block that could not be used."""
    return any(block > usable_blocks for _, block in stored)
