"""`python -m tests.pool.deciding_process CONFIG`: the pool's deciding half, alone in a process.

Each line of input is a prompt's tokens. Each line of output is the orders to load what the pool has of it.
"""

import json
import sys
from array import array

import msgspec

from kvrelay.connector import (
    CacheSpec,
    ConnectorContext,
    ConnectorRequest,
    PageRef,
    PrefixLoad,
    SchedulerOutput,
)
from kvrelay.core.hashing import BlockHashes
from kvrelay.pool.config import KvConnectorConfig
from kvrelay.pool.connection import connect
from kvrelay.pool.scheduler import PoolScheduler
from tests.support.waiting import eventually


def block_hashes(spec, prompt):
    hashes = BlockHashes(spec.tokens_per_block, salt=None)
    hashes.extend(array("i", prompt), len(prompt))
    return hashes.whole


def decide(scheduler, spec, prompt, request_id):
    hashes = block_hashes(spec, prompt)
    request = ConnectorRequest(request_id, 0, hashes, len(hashes) * spec.tokens_per_block, 1, spec, lambda *_: False)
    end = eventually(lambda: scheduler.reserve_prefix(request, 0, request_id)).num_tokens
    needed = sorted((block, group) for group in range(len(spec.groups)) for block in spec.needed_blocks(group, end))
    pages = tuple(PageRef(group, block, hashes[block], 2 * block + 1) for block, group in needed)
    scheduler.request_finished(request)
    loads = (PrefixLoad(request_id, request_id, 0, end, True, pages, 1),) if pages else ()
    return scheduler.build_connector_meta(SchedulerOutput(loads))


def main():
    given = json.loads(sys.argv[1])
    spec = msgspec.convert(given["spec"], CacheSpec)
    connection = connect(KvConnectorConfig(**given["config"]).store, ConnectorContext(spec, given["fingerprint"]))
    scheduler = PoolScheduler(connection)
    for request_id, line in enumerate(sys.stdin):
        print(msgspec.json.encode(decide(scheduler, spec, json.loads(line), request_id)).decode(), flush=True)
    connection.close()
    print(json.dumps(sorted(sys.modules)))


if __name__ == "__main__":
    main()
