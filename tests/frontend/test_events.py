"""KV events over ZeroMQ and gRPC. tests/engines/vllm/test_events.py reads them with vLLM's classes."""

import random
import socket
from array import array

import msgspec
import pytest
from smg_grpc_proto.generated.common_pb2 import SubscribeKvEventsRequest

from kvrelay.bench.cluster import Cluster
from kvrelay.config.settings import KvEventsConfig
from kvrelay.connector import tenant_of
from kvrelay.core.changes import Block, CacheChanges, short_hash
from kvrelay.errors import ConfigError
from kvrelay.frontend.events.log import EventLog
from kvrelay.frontend.events.zeromq import Publisher
from kvrelay.server.grpc.smg.events import batch_message
from kvrelay.server.grpc.subscription import in_chunks
from tests.support.adapters import save_adapter
from tests.support.events import (
    PROMPTS,
    SMALL_CACHE,
    Index,
    check_index_through_evictions_a_reset_and_reconnects,
    publishing_server,
)
from tests.support.grpc_server import GrpcServer
from tests.support.models import WINDOW, random_prompt
from tests.support.servers import complete

ON = {"enable_kv_cache_events": True}


def test_an_index_equals_the_cache_and_no_salt_is_shown(llama):
    payloads = []

    def decode(payload):
        payloads.append(payload)
        return msgspec.msgpack.decode(payload)[1]

    with publishing_server(llama, decode) as (server, subscriber):
        check_index_through_evictions_a_reset_and_reconnects(server, subscriber)
        subscriber.disconnect()
        complete(server, PROMPTS[0][:70], 1, cache_salt="a secret")
        subscriber.connect()
    assert decode(payloads[-1])[-1]["extra_keys"] == [[tenant_of("a secret")], None]
    assert b"a secret" not in b"".join(payloads)


def test_blocks_are_shown_only_under_a_name_that_leads_to_their_weights(llama, start_engine, tmp_path):
    engine = start_engine(llama, kv_events_config=ON, lora_adapters={"x": save_adapter(tmp_path, llama)})
    events, batches, digest = EventLog(9), [], engine.ready.adapters["x"].digest
    events.name_adapters({"x": digest})
    events.on_batch = batches.append

    def shown_after(prompt=None, **adapters):
        events.name_adapters(adapters)
        for name in (None, "x") if prompt else ():
            engine.generate(prompt, adapter=name, max_tokens=1)
        for changes in engine.engine.take_changes():
            events.add(changes)
        index = {}
        for batch in batches:
            for name in batch.removed:
                del index[name]
            index |= {block.name: block for block in batch.stored}
        assert index == {block.name: block for block in events.snapshot().stored}
        return sorted(block.adapter or "" for block in index.values())

    assert shown_after(random_prompt(20), x=digest) == ["", "x"]
    assert shown_after(random_prompt(20, 1), x=b"other weights") == ["", ""]
    assert shown_after(y=digest) == ["", "", "y", "y"]
    assert shown_after(z=digest) == ["", "", "z", "z"]
    assert shown_after() == ["", ""]


def test_changes_add_up_to_the_whole_blocks_of_every_group(gemma, start_engine, tmp_path):
    """With loads, preemptions and deletions, and with windows that slide."""
    engine = start_engine(gemma, cache={"max_tokens": 256}, pool=tmp_path, kv_events_config=ON, max_num_tokens=40)
    rng, events, index = random.Random(0), EventLog(1), engine.engine._scheduler._cache.allocator._index
    windows = set()
    for _ in range(300):
        prompt = rng.choice(PROMPTS)[: rng.randint(1, 170)]
        if rng.random() < 0.2:
            engine.submit(prompt, max_tokens=rng.choice((1, 40)))
        if rng.random() < 0.02:
            engine.steer("delete", prompt)
        engine.step()
        for changes in engine.engine.take_changes():
            events.add(changes)
        blocks = events.snapshot().stored
        assert {block.name for block in blocks} == {(group, short_hash(each)) for group, each in index}
        windows |= {block.window for block in blocks}
    assert windows == {None, WINDOW} and engine.metric("pool_pages_loaded_total")


def test_attention_owners_appear_as_one_cache(llama, start_engine):
    engine = start_engine(llama, tensor_parallel_size=2, enable_attention_dp=True, kv_events_config=ON)
    engine.generate_all([random_prompt(33, seed) for seed in range(2)], max_tokens=1)
    assert [len(changes.stored) for changes in engine.engine.take_changes()] == [2, 2]

    events, head, tail = EventLog(9), block(1, None), block(2, 1)
    for changes in ([], [head, tail]), ([], [head]), ([head.name, tail.name], []), ([head.name], []):
        events.add(CacheChanges(*changes))
    assert [batch[2:] for batch in events.since(1)] == [
        (False, [], [head, tail]),
        (False, [tail.name], []),
        (True, [], []),
    ]


def block(number, parent):
    return Block(0, number, parent, array("i", [number]).tobytes(), None, None, None, ())


def test_a_snapshot_has_parents_first_in_chunks_that_lead_up_to_its_number():
    events = EventLog(2)
    for first in (2000, 1000, 0):
        events.add(CacheChanges([], [block(each + 1, each or None) for each in range(first, first + 1000)]))
    assert [events.since(first) and len(events.since(first)) for first in (1, 2, 4, 5)] == [None, 2, [], None]
    chunks = [batch_message(*each) for each in in_chunks(events.snapshot())]
    assert [(each.sequence_number, each.events[0].HasField("cleared")) for each in chunks] == [
        (1, True),
        (2, False),
        (3, False),
    ]
    assert [each.block_hash for chunk in chunks for each in chunk.events[-1].stored.blocks] == list(range(1, 3001))


def as_dict(event):
    if event.HasField("stored"):
        blocks, has_parent = event.stored.blocks, event.stored.HasField("parent_block_hash")
        return {
            "type": "BlockStored",
            "block_hashes": [each.block_hash for each in blocks],
            "parent_block_hash": event.stored.parent_block_hash if has_parent else None,
            "token_ids": [token for each in blocks for token in each.token_ids],
            "block_size": blocks[0].block_size,
        }
    return {
        "type": "BlockRemoved" if event.HasField("removed") else "AllBlocksCleared",
        "block_hashes": event.removed.block_hashes,
    }


def test_a_grpc_subscriber_gets_the_present_state_then_changes_and_can_resume(llama):
    index = Index()

    def read(stream):
        for event in (batch := next(stream)).events:
            index.apply(as_dict(event))
        return batch.sequence_number

    with Cluster() as cluster:
        config = ON | {"publisher": "null"}
        server = GrpcServer(cluster, llama, kv_cache_config=SMALL_CACHE, kv_events_config=config).wait_ready()
        server.complete(PROMPTS[0], 1)
        stream = server.stub.SubscribeKvEvents(SubscribeKvEventsRequest(), timeout=120)
        assert (read(stream), index.hit(PROMPTS[0])) == (1, 160)
        stream.cancel()
        for prompt in PROMPTS[1:]:
            server.complete(prompt, 1)
        stream = server.stub.SubscribeKvEvents(SubscribeKvEventsRequest(start_sequence_number=2), timeout=120)
        assert [read(stream) for _ in PROMPTS[1:]] == [2, 3, 4, 5, 6] and "BlockRemoved" in index.kinds
        foretold = index.hit(PROMPTS[1])
        assert server.complete(PROMPTS[1], 1).cached_tokens // 32 * 32 == foretold < 160
        assert (read(stream), index.hit(PROMPTS[1])) == (7, 160)
        server.process.stop()
        assert list(stream) == []


def test_events_are_off_and_on_loopback_unless_asked_and_a_bad_endpoint_is_named():
    assert not KvEventsConfig().enable_kv_cache_events and KvEventsConfig().endpoint.startswith("tcp://127.0.0.1:")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        endpoint = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(ConfigError, match=f"cannot listen on '{endpoint}': Address already in use"):
            Publisher(KvEventsConfig(endpoint=endpoint), EventLog(1))
    with pytest.raises(ConfigError, match="cannot connect to '5557'"):
        Publisher(KvEventsConfig(endpoint="5557"), EventLog(1))
