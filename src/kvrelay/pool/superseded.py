"""Removes the snapshots that a conversation has left behind. Only those that have a *mark* ever go.

To the server that resumes from it, a snapshot that served one turn looks like one at the end of a shared document. So
its writer stores a mark: an empty page under another hash, which is checked, evicted and deleted like any page.

A load on another server may be reading one. Its pages are then missing or fail their check, and it computes them.
"""

import asyncio
from collections.abc import Iterable
from itertools import compress

from kvrelay.connector import CacheSpec
from kvrelay.core.retention import LONG_TOKENS
from kvrelay.pool.client import StoreClient
from kvrelay.pool.keys import KeySpace
from kvrelay.pool.orders import UsedPrefix

Page = tuple[int, bytes]
"""(layer group, block hash)"""
_PAUSES_SECONDS = (0.01, 0.05, 0.2, 0.5)


def mark_of(block_hash: bytes) -> bytes:
    """A sweep names one for every block of a prompt, which a second digest would make slow."""
    return block_hash[::-1]


def marks_of(spec: CacheSpec, pages: Iterable[Page]) -> list[Page]:
    """Those that the snapshots among `pages` may have."""
    return [(group, mark_of(block_hash)) for group, block_hash in pages if group == spec.state_groups.start]


async def unmark(client: StoreClient, keys: KeySpace, spec: CacheSpec, pages: list[Page], tenant: str | None) -> None:
    """The snapshots among `pages` then stay until they are evicted."""
    if marks := marks_of(spec, pages):
        await client.remove(keys.at_all_sizes(marks, tenant), client.timeout)


async def wait_for_other_ranks(client: StoreClient, keys: KeySpace, spec: CacheSpec, prefix: UsedPrefix) -> None:
    """Only the store tells when they have saved a prompt's snapshot, which they do after its KV."""
    own = prefix.block_hashes[prefix.snapshot_at // spec.tokens_per_block - 1]
    wanted = keys.on_all_ranks([(group, own) for group in spec.state_groups], prefix.tenant)
    for pause in _PAUSES_SECONDS:
        async with client.renewal_turns:
            if all(await client.contains(wanted)):
                return
        await asyncio.sleep(pause)


async def remove_superseded(client: StoreClient, keys: KeySpace, spec: CacheSpec, prefix: UsedPrefix) -> None:
    """For a prefix whose KV is stored. If its own snapshot is not, a later turn removes what this one has to leave."""

    def pages_of(hashes: Iterable[bytes]) -> list[Page]:
        return [(group, block_hash) for block_hash in hashes for group in spec.state_groups]

    *earlier, own = prefix.block_hashes[: prefix.snapshot_at // spec.tokens_per_block]
    marks = [(spec.state_groups.start, mark_of(block_hash)) for block_hash in earlier]
    found = await client.contains(keys.on_all_ranks(marks + pages_of([own]), prefix.tenant))
    marked = list(compress(earlier, found[:: keys.size]))
    if prefix.snapshot_at >= LONG_TOKENS:  # for an edit of the last message, or another branch from the turn before
        del marked[-1:]
    if marked and all(found[len(marks) * keys.size :]):
        pages = pages_of(marked)
        await client.remove(keys.at_all_sizes(pages + marks_of(spec, pages), prefix.tenant), client.timeout)
        client.counters.add("snapshots_superseded", len(marked))
