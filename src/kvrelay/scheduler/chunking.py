"""Fits the next tokens of one request into a batch."""

from dataclasses import replace

from kvrelay.cache.manager import CacheManager
from kvrelay.cache.table import PageTable
from kvrelay.scheduler.batch import Batch
from kvrelay.scheduler.sequence import Sequence


def add_chunk(cache: CacheManager, seq: Sequence, batch: Batch, budget: int) -> bool:
    """Schedule what fits `budget` and the cache. False means that not even one token found a page."""
    table = seq.table
    assert table is not None
    if budget <= 0:
        return True
    if not (seq.has_begun or seq.is_loading):
        _begin(cache, seq, table, batch)
    wanted = min(seq.num_runnable, budget)
    num_tokens = min(wanted, cache.tokens_that_fit(table) - seq.num_scheduled)
    if num_tokens < wanted:
        batch.pages_wanted += cache.pages_to_grow(table, seq.num_scheduled + wanted) - cache.pool.num_ready
    if num_tokens:
        cache.grow(table, _with_room_to_draft(cache, seq, table, seq.num_scheduled + num_tokens))
        batch.add(seq, table, num_tokens)
    return num_tokens > 0


def _with_room_to_draft(cache: CacheManager, seq: Sequence, table: PageTable, end: int) -> int:
    """Each draft but the last is fed to the draft layer, and takes a slot. With no page to spare there are fewer."""
    if not seq.max_drafts or end < len(seq.content.tokens):
        return end
    return max(end, min(end + seq.max_drafts - 1, seq.max_length - 1, cache.tokens_that_fit(table)))


def _begin(cache: CacheManager, seq: Sequence, table: PageTable, batch: Batch) -> None:
    seq.has_begun = True
    cache.retention.resume(table)
    gained, copies = cache.reuse_partial(table)
    if gained:
        seq.num_scheduled += gained
        seq.count_cached(replace(seq.cached, device=seq.cached.device + gained))
        batch.copies += copies
        batch.held += [copy.source for copy in copies]
