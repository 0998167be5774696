"""KV events as the messages of `SubscribeKvEvents`."""

from array import array

from smg_grpc_proto.generated import common_pb2 as pb

from kvrelay.core.changes import Block
from kvrelay.frontend.events.log import Batch, attention_kind, by_group, runs
from kvrelay.server.grpc.subscription import Chunk

_ON_DEVICE = {"tier": pb.KV_CACHE_TIER_DEVICE, "medium": "GPU"}


def batch_message(batch: Batch, chunk: Chunk | None) -> pb.KvEventBatch:
    message = pb.KvEventBatch(sequence_number=batch.number, timestamp=batch.time)
    if chunk:
        message.snapshot.CopyFrom(
            pb.KvSnapshotChunk(index=chunk.position, count=chunk.num_chunks, blocks=chunk.num_blocks)
        )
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
