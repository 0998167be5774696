"""Follows the KV events for one subscriber."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from typing import NamedTuple

from kvrelay.core.layout import ceil_div
from kvrelay.frontend.events.log import Batch, EventLog

EVENTS_ARE_OFF = "cache events are off; kv_events_config turns them on"
_POLL_S = 0.01
_SNAPSHOT_BLOCKS = 1024
"""In one message, since clients take at most 4 MiB."""


class Chunk(NamedTuple):
    """Where a batch stands in a snapshot."""

    position: int
    num_chunks: int
    num_blocks: int


async def subscribe(
    events: EventLog, first: int | None, is_over: Callable[[], bool]
) -> AsyncIterator[tuple[Batch, Chunk | None]]:
    """A subscriber that names no `first` batch, or has fallen too far behind, is sent the present state."""
    while not is_over():
        if first is None or (batches := events.since(first)) is None:
            snapshot = await asyncio.to_thread(events.snapshot)
            first = snapshot.number + 1
            for chunk in in_chunks(snapshot):
                yield chunk
        else:
            first += len(batches)
            for batch in batches:
                yield batch, None
        await asyncio.sleep(_POLL_S)


def in_chunks(snapshot: Batch) -> Iterator[tuple[Batch, Chunk]]:
    """Their numbers must lead up to the snapshot's, so there cannot be more of them than there were batches."""
    blocks = snapshot.stored
    size = max(_SNAPSHOT_BLOCKS, ceil_div(len(blocks), snapshot.number or 1))
    starts = range(0, len(blocks) or 1, size)
    for index, start in enumerate(starts):
        number = snapshot.number - len(starts) + 1 + index
        batch = snapshot._replace(number=number, clears=not index, stored=blocks[start : start + size])
        yield batch, Chunk(index, len(starts), len(blocks))
