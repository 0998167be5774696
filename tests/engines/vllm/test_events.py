"""vLLM's own classes decode the KV events of `kvrelay serve`."""

import msgspec
from vllm.distributed.kv_events import KVEventBatch

from tests.support.events import check_index_through_evictions_a_reset_and_reconnects, publishing_server


def decode(payload):
    events = msgspec.msgpack.decode(payload, type=KVEventBatch).events
    return [{"type": type(event).__name__, **msgspec.structs.asdict(event)} for event in events]


def test_an_index_of_vllms_events_equals_our_cache(llama):
    with publishing_server(llama, decode) as (server, subscriber):
        check_index_through_evictions_a_reset_and_reconnects(server, subscriber)
