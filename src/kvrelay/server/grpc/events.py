"""KV events as the messages of `SubscribeKvEvents`."""

import asyncio
from array import array
from collections.abc import AsyncIterator, Callable, Iterator

from smg_grpc_proto.generated import common_pb2 as pb

from kvrelay.core.changes import Block
from kvrelay.core.layout import ceil_div
from kvrelay.frontend.events.log import Batch, EventLog, attention_kind, by_group, runs

_POLL_S = 0.01
_SNAPSHOT_BLOCKS = 1024
"""In one message, since clients take at most 4 MiB."""
_ON_DEVICE = {"tier": pb.KV_CACHE_TIER_DEVICE, "medium": "GPU"}


async def subscribe(events: EventLog, first: int, is_over: Callable[[], object]) -> AsyncIterator[pb.KvEventBatch]:
    """A subscriber that asks for 0, or has fallen too far behind, is sent the present state."""
    batches = events.since(first) if first else None
    while not is_over():
        if batches is None:
            snapshot = await asyncio.to_thread(events.snapshot)
            messages, first = _in_chunks(snapshot), snapshot.number + 1
        else:
            messages, first = map(_message, batches), first + len(batches)
        for message in messages:
            yield message
        await asyncio.sleep(_POLL_S)
        batches = events.since(first)


def _in_chunks(snapshot: Batch) -> Iterator[pb.KvEventBatch]:
    """Their numbers must lead up to the snapshot's, so there cannot be more of them than there were batches."""
    blocks = snapshot.stored
    size = max(_SNAPSHOT_BLOCKS, ceil_div(len(blocks), snapshot.number or 1))
    starts = range(0, len(blocks) or 1, size)
    for index, start in enumerate(starts):
        number = snapshot.number - len(starts) + 1 + index
        message = _message(snapshot._replace(number=number, clears=not index, stored=blocks[start : start + size]))
        message.snapshot.CopyFrom(pb.KvSnapshotChunk(index=index, count=len(starts), blocks=len(blocks)))
        yield message


def _message(batch: Batch) -> pb.KvEventBatch:
    message = pb.KvEventBatch(sequence_number=batch.number, timestamp=batch.time)
    if batch.clears:
        message.events.add(cleared={})
    for group, hashes in by_group(batch.removed).items():
        message.events.add(removed={"block_hashes": map(_signed, hashes), "group_idx": group, **_ON_DEVICE})
    for run in runs(batch.stored):
        message.events.add(stored=_stored(run))
    return message


def _stored(run: list[Block]) -> pb.KvBlocksStored:
    first = run[0]
    return pb.KvBlocksStored(
        blocks=map(_block, run),
        parent_block_hash=None if first.parent is None else _signed(first.parent),
        group_idx=first.group,
        kv_cache_spec_kind=attention_kind(first),
        kv_cache_spec_sliding_window=first.window,
        lora_name=first.adapter,
        cache_salt=first.tenant,
        **_ON_DEVICE,
    )


def _block(block: Block) -> pb.KvBlock:
    tokens = array("i", block.tokens)
    images = [{"multimodal": {"identifier": name, "offset": offset}} for name, offset in block.images]
    return pb.KvBlock(block_hash=_signed(block.hash), token_ids=tokens, block_size=len(tokens), extra_keys=images)


def _signed(short_hash: int) -> int:
    return int.from_bytes(short_hash.to_bytes(8), signed=True)
