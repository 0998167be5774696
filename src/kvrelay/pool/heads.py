"""Makes heads outlive their tails in a store that evicts by age and knows nothing of prefixes."""

from contextlib import suppress

from kvrelay.connector import ConnectorRequest
from kvrelay.core.layout import ceil_div
from kvrelay.pool.client import StoreClient
from kvrelay.pool.keys import KeySpace
from kvrelay.pool.stores.protocol import StoreError

_SLICES = 8


async def renew_heads(client: StoreClient, keys: KeySpace, request: ConnectorRequest) -> None:
    """Pages are written and read from the head on, which leaves it oldest. Use them again from the other end."""
    spec, groups = request.spec, range(len(request.spec.groups))
    pages = sorted((block, group) for group in groups for block in spec.needed_blocks(group, request.max_tokens))
    names = keys.on_all_ranks((group, request.block_hashes[block]) for block, group in pages)
    # In slices, since Mooncake promises no order within one call.
    size = ceil_div(len(names), _SLICES) or 1
    with suppress(StoreError):
        async with client.renewal_turns:
            for start in reversed(range(0, len(names), size)):
                await client.contains(names[start : start + size])
