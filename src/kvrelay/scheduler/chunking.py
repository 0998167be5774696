"""Fits the next tokens of one request into a batch."""

from dataclasses import replace

from kvrelay.cache.manager import CacheManager
from kvrelay.cache.table import PageTable
from kvrelay.scheduler.batch import Batch
from kvrelay.scheduler.sequence import Sequence


class Chunker:
    def __init__(self, cache: CacheManager, chunked_prefill: bool) -> None:
        self._cache, self._chunked_prefill = cache, chunked_prefill

    def smallest(self, seq: Sequence, runnable: int) -> int:
        """The least that a chunk may have. A replay is always chunked, as it may have outgrown the budget."""
        return 1 if self._chunked_prefill or seq.num_generated else runnable

    def add(self, seq: Sequence, batch: Batch, budget: int) -> int:
        """Schedule what fits `budget` and the cache. If nothing does for want of pages, give how many."""
        table = seq.table
        assert table is not None
        if not (seq.has_begun or seq.is_loading) and budget > 0:
            self._begin(seq, table, batch)
        runnable = seq.num_runnable
        smallest, wanted = self.smallest(seq, runnable), min(runnable, budget)
        if wanted < smallest:
            return 0
        num_tokens = min(wanted, self._cache.tokens_that_fit(table) - seq.num_scheduled)
        if num_tokens < wanted:
            short = self._cache.pages_to_grow(table, seq.num_scheduled + wanted) - self._cache.pool.num_ready
            batch.pages_wanted += short
        if num_tokens < smallest:
            return self._cache.pages_to_grow(table, seq.num_scheduled + smallest)
        self._cache.grow(table, seq.num_scheduled + num_tokens)
        batch.add(seq, table, num_tokens)
        return 0

    def _begin(self, seq: Sequence, table: PageTable, batch: Batch) -> None:
        seq.has_begun = True
        self._cache.retention.resume(table)
        gained, copies = self._cache.reuse_partial(table)
        if gained:
            seq.num_scheduled += gained
            seq.count_cached(replace(seq.cached, device=seq.cached.device + gained))
            batch.copies += copies
            batch.held += [source for source, _ in copies]
