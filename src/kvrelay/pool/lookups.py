"""Asks the store which of a request's pages it has, without making the scheduler wait."""

from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import compress

from kvrelay.connector import ConnectorRequest
from kvrelay.pool.background import Background
from kvrelay.pool.client import StoreClient
from kvrelay.pool.keys import KeySpace
from kvrelay.pool.stores.protocol import StoreError

RENEW_SECONDS = 0.5
"""A lookup leases what it finds, and that lease is the reservation. It is renewed while the request waits."""

Stored = frozenset[tuple[int, int]]
"""(layer group, block)"""
Prepare = Callable[[list[str]], Awaitable[None]]
"""Awaited with the keys, before the store is asked for them."""


@dataclass(slots=True)
class _Lookup:
    attempt: int
    start: int
    asked_at: float
    pending: Future[Stored] | None
    stored: Stored | None = None


class Lookups:
    """Lives on the engine's thread, with one entry for each request."""

    def __init__(
        self, client: StoreClient, keys: KeySpace, background: Background, prepare: Prepare, wake: Callable[[], None]
    ) -> None:
        self._client, self._keys, self._background, self._prepare = client, keys, background, prepare
        self._wake = wake
        self._lookups: dict[int, _Lookup] = {}

    def __len__(self) -> int:
        return len(self._lookups)

    def stored(self, request: ConnectorRequest, start: int) -> Stored | None:
        """The latest answer, or None until there is one."""
        now, lookup = self._client.now(), self._lookups.get(request.request_id)
        if lookup is None or lookup.attempt != request.attempt:
            first = self._background.start(self._ask(request, start, counted=True))
            first.add_done_callback(lambda _: self._wake())
            lookup = self._lookups[request.request_id] = _Lookup(request.attempt, start, now, first)
        elif start < lookup.start:  # its local hit is being evicted while it waits, so ask about all of it
            whole = self._background.start(self._ask(request, 0, counted=False))
            lookup = self._lookups[request.request_id] = _Lookup(request.attempt, 0, now, whole)
        if lookup.pending and lookup.pending.done():
            lookup.stored, lookup.pending = lookup.pending.result(), None
        elif lookup.pending is None and now - lookup.asked_at > RENEW_SECONDS:
            lookup.asked_at = now
            lookup.pending = self._background.start(self._ask(request, lookup.start, counted=False))
        return lookup.stored

    def forget(self, request: ConnectorRequest) -> None:
        self._lookups.pop(request.request_id, None)

    async def _ask(self, request: ConnectorRequest, start: int, *, counted: bool) -> Stored:
        spec, figures, groups = request.spec, self._client.figures, range(len(request.spec.groups))
        blocks = range(start // spec.tokens_per_block, spec.blocks_for(request.max_tokens))
        pages = [(group, block) for block in blocks for group in groups]
        keys = self._keys.on_all_ranks([(group, request.block_hashes[block]) for group, block in pages])
        await self._prepare(keys)
        try:
            with figures.timing("lookup"):
                found = await self._client.contains(keys)
        except StoreError:
            figures.add("lookup_failures")
            return frozenset()
        if (size := self._keys.size) > 1:
            found = [all(found[first : first + size]) for first in range(0, len(found), size)]
        stored = frozenset(compress(pages, found))
        if counted:
            end = request.max_tokens
            if not all(found):
                end = spec.longest_prefix(end, lambda group, block: block < blocks.start or (group, block) in stored)
            figures.add("lookups")
            figures.add("hits", end > start)
            figures.add("holes", _has_hole(found, len(spec.groups), spec.blocks_for(end) - blocks.start))
        return stored


def _has_hole(found: list[bool], num_groups: int, usable_blocks: int) -> bool:
    """Whether anything is stored beyond the first block that could not be used."""
    return any(found[(usable_blocks + 1) * num_groups :])
