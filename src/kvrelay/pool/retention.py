"""Carries a request's retention to the pages of its prompt that the store has, whoever saved them."""

import math
from collections.abc import Sequence

from kvrelay.connector import CacheSpec, Priority
from kvrelay.core.retention import DEFAULT_PRIORITY, Retention
from kvrelay.pool.client import StoreClient
from kvrelay.pool.keys import KeySpace
from kvrelay.pool.superseded import unmark


async def keep_prefix(
    client: StoreClient,
    keys: KeySpace,
    spec: CacheSpec,
    block_hashes: Sequence[bytes],
    retention: Retention,
    tenant: str | None,
) -> None:
    """For each range, the pages that a hit up to its end would read. Its time to live runs from now."""
    size, groups = spec.tokens_per_block, range(len(spec.groups))
    for rule in retention.token_range_retention_configs:
        end = size * len(block_hashes if rule.token_end is None else block_hashes[: rule.token_end // size])
        needed = {(block, group) for group in groups for block in spec.needed_blocks(group, end)}
        # A prompt's own snapshot may lie a block before its last.
        needed |= {(block, group) for group in spec.state_groups for block in spec.needed_blocks(group, end - size)}
        pages = [(group, block_hashes[block]) for block, group in sorted(needed) if block >= rule.token_start // size]
        if pages and rule.priority > DEFAULT_PRIORITY:
            lasts = math.inf if rule.duration_ms is None else rule.duration_ms / 1000
            await client.keep(keys.on_all_ranks(pages, tenant), Priority(rule.priority, client.now() + lasts))
            await unmark(client, keys, spec, pages, tenant)
