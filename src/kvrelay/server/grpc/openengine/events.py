"""KV events as OpenEngine's messages, and where else a client can read them."""

import socket
from array import array
from collections.abc import Iterator

from openengine.v1 import kv_pb2 as pb

from kvrelay.core.changes import Block
from kvrelay.frontend.events.endpoints import listens_on
from kvrelay.frontend.events.log import Batch, attention_kind, by_group, extra_keys, runs
from kvrelay.server.grpc.served import Served
from kvrelay.system.network import split_address


def batch_message(batch: Batch) -> pb.KvEventBatch:
    message = pb.KvEventBatch(sequence_number=batch.number, timestamp_unix_nanos=int(batch.time * 1e9))
    if batch.clears:
        message.events.add(all_blocks_cleared={})
    for group, hashes in by_group(batch.removed).items():
        removed = pb.BlockRemoved(block_hashes=map(_hash, hashes), medium=pb.STORAGE_MEDIUM_GPU, group_idx=group)
        message.events.add(block_removed=removed)
    for run in runs(batch.stored):
        message.events.add(block_stored=_stored(run))
    return message


def sources(served: Served) -> Iterator[pb.KvEventSource]:
    config = served.settings.kv_events_config
    common = {"data_parallel_rank": 0, "schema_version": 1, "buffer_steps": config.buffer_steps}
    if config.publisher == "zmq" and listens_on(config.endpoint) and (live := _tcp_endpoint(config.endpoint)):
        replay = _tcp_endpoint(config.replay_endpoint or "")
        yield pb.KvEventSource(
            transport="zmq",
            endpoint_addr=live,
            topic=config.topic,
            replay_endpoint=replay and _url(replay),
            encoding="msgpack",
            hwm=config.hwm,
            max_queue_size=min(config.max_queue_size, 2**32 - 1),
            **common,
        )
    yield pb.KvEventSource(
        transport="grpc", endpoint_addr=_endpoint(served.address, "grpc"), encoding="protobuf", **common
    )


def _stored(run: list[Block]) -> pb.BlockStored:
    first, tokens = run[0], array("i", b"".join(block.tokens for block in run))
    return pb.BlockStored(
        block_hashes=[_hash(block.hash) for block in run],
        parent_block_hash=None if first.parent is None else _hash(first.parent),
        token_ids=tokens,
        block_size=len(tokens) // len(run),
        lora_name=first.adapter,
        medium=pb.STORAGE_MEDIUM_GPU,
        extra_keys=[pb.OpaqueKeyTuple(values=map(_as_text, extra_keys(block))) for block in run],
        group_idx=first.group,
        kv_cache_spec_kind=attention_kind(first),
        kv_cache_spec_sliding_window=first.window,
    )


def _hash(short_hash: int) -> pb.KvBlockHash:
    return pb.KvBlockHash(value=short_hash.to_bytes(8), encoding="bytes")


def _as_text(key: str | tuple[str, int]) -> str:
    return key if isinstance(key, str) else f"{key[0]}:{key[1]}"


def _tcp_endpoint(url: str) -> pb.KvEndpoint | None:
    """None for what the protocol cannot name, such as a Unix socket."""
    try:
        return _endpoint(url.removeprefix("tcp://").replace("*:", "0.0.0.0:"), "tcp")
    except ValueError:
        return None


def _endpoint(address: str, protocol: str) -> pb.KvEndpoint:
    """A client cannot connect to a wildcard, so this host's name stands for it."""
    host, port = split_address(address)
    return pb.KvEndpoint(host=socket.gethostname() if host in ("0.0.0.0", "::") else host, port=port, protocol=protocol)


def _url(endpoint: pb.KvEndpoint) -> str:
    return (
        f"tcp://[{endpoint.host}]:{endpoint.port}" if ":" in endpoint.host else f"tcp://{endpoint.host}:{endpoint.port}"
    )
