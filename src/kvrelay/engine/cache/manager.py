"""Gives requests their pages: by matching a prefix, by allocating, and by sliding windows along."""

import logging
from array import array
from operator import attrgetter

from kvrelay.config.settings import KvCacheConfig
from kvrelay.core.eviction import Clock
from kvrelay.core.hashing import digest
from kvrelay.core.layout import CacheSpec, HasPage, PageRef
from kvrelay.core.step import NO_PAGE, PageCopy
from kvrelay.engine.cache.changes import ChangeTracker
from kvrelay.engine.cache.pages import PageAllocator
from kvrelay.engine.cache.partial import PartialIndex
from kvrelay.engine.cache.retention import RetentionPolicy
from kvrelay.engine.cache.snapshots import Snapshots
from kvrelay.engine.cache.table import Content, PageTable

log = logging.getLogger(__name__)

Hole = tuple[int, int]
"""The (block, layer group) of a page that a table needs and the cache lacks."""


class CacheManager:
    def __init__(
        self,
        spec: CacheSpec,
        allocator: PageAllocator,
        config: KvCacheConfig,
        clock: Clock,
        *,
        tracks_changes: bool = False,
    ) -> None:
        self.spec = spec
        self.allocator = allocator
        self.changes = ChangeTracker(spec, allocator) if tracks_changes else None
        self.retention = RetentionPolicy(spec, allocator, config, clock, self.changes)
        self.reuses = config.enable_block_reuse
        self.snapshots = Snapshots(spec, allocator) if spec.state_groups else None
        self._groups, self._state_pages = spec.attention_groups, len(spec.state_groups)
        reuses_parts = self.reuses and config.enable_partial_reuse and not self.snapshots
        self._partial = PartialIndex(allocator.capacity) if reuses_parts else None
        if self.snapshots:
            log.info("partial reuse and the splitting of slow loads are off, because the model has recurrent state")

    # Matching

    def has_page(self, content: Content) -> HasPage:
        hashes, find = content.prefix.hashes, self.allocator.find
        return lambda group, block: find((group, hashes[block])) is not None

    def match(self, content: Content, max_tokens: int) -> int:
        """The longest cached prefix, in tokens."""
        return self.spec.longest_prefix(max_tokens, self.has_page(content))

    def match_kv(self, content: Content) -> int:
        """The same for a hybrid model's KV alone, which shows how far other prompts were alike."""
        return self.spec.without_state.longest_prefix(content.prefix.num_tokens, self.has_page(content))

    def attach(self, content: Content, num_tokens: int) -> tuple[PageTable, list[Hole]]:
        """A table that holds the cached pages needed to resume at `num_tokens`, and the holes left in it."""
        spec = self.spec
        table = PageTable(content, len(self._groups), spec.blocks_for(num_tokens), num_tokens // spec.tokens_per_block)
        hashes, holes = content.prefix.hashes, []
        if self.snapshots and num_tokens:
            table.states[table.num_blocks - 1], table.last_snapshot = (
                array("i", [NO_PAGE]) * self._state_pages,
                num_tokens,
            )
        for group in range(len(spec.groups)):
            for block in spec.needed_blocks(group, num_tokens):
                page = self.allocator.find((group, hashes[block]))
                if page is None:
                    holes.append((block, group))
                else:
                    self.allocator.hold(page)
                    table.put(group, block, page)
        return table, holes

    def fill(self, table: PageTable, holes: list[Hole]) -> tuple[PageRef, ...]:
        """Allocate pages for a load to write, heads first."""
        hashes, refs = table.content.prefix.hashes, []
        for block, group in sorted(holes):
            table.put(group, block, page := self.allocator.allocate())
            refs.append(PageRef(group, block, hashes[block], page))
        return tuple(refs)

    def reused(self, table: PageTable) -> list[PageRef]:
        """Count the hit of a table that has just been attached for good, and give its pages."""
        hashes = table.content.prefix.hashes
        refs = [
            PageRef(group, block, hashes[block], page)
            for group, pages in enumerate(table.pages)
            for block, page in enumerate(pages)
            if page != NO_PAGE
        ]
        if self.snapshots and table.states:
            refs += [ref for ref in self.snapshots.refs(table, table.num_blocks - 1) if ref.page != NO_PAGE]
        refs.sort(key=attrgetter("block"))
        self.retention.reuse(table.content, refs)
        return refs

    def reuse_partial(self, table: PageTable) -> tuple[int, list[PageCopy]]:
        """Add the next block as a copy of one that begins alike: (tokens gained, copies).

        The caller takes over a hold on each copy's source.
        """
        content, block = table.content, table.num_blocks
        if self._partial is None or block != table.num_published or self.allocator.num_ready < 2 * len(self._groups):
            return 0, []
        wanted = content.block_tokens(block, content.num_reusable)
        gained, block_hash = self._partial.best(content.hashes.parent_of(block), wanted, self._is_cached)
        if not gained:
            return 0, []
        sources = [page for group in self._groups if (page := self.allocator.find((group, block_hash))) is not None]
        for page in sources:
            self.allocator.hold(page)
        self.grow(table, block * self.spec.tokens_per_block + 1)
        pairs = enumerate(zip(sources, table.pages, strict=True))
        return gained, [PageCopy(page, pages[block], gained, group) for group, (page, pages) in pairs]

    def _is_cached(self, block_hash: bytes) -> bool:
        return all(self.allocator.find((group, block_hash)) is not None for group in self._groups)

    # Growing

    def tokens_that_fit(self, table: PageTable) -> int:
        """The length to which `table` could grow now."""
        blocks = max(0, self.allocator.num_ready - self._state_pages) // len(self._groups)
        return (table.num_blocks + blocks) * self.spec.tokens_per_block

    def pages_to_grow(self, table: PageTable, num_tokens: int) -> int:
        blocks = self.spec.blocks_for(num_tokens) - table.num_blocks
        return blocks * len(self._groups) + self._state_pages if blocks > 0 else 0

    def pages_to_reach(self, table: PageTable, num_tokens: int, chunk_tokens: int) -> int:
        """Like `pages_to_grow`, but chunk by chunk, so that sliding groups give pages back on the way."""
        blocks = self.spec.blocks_for(num_tokens) - table.num_blocks
        if blocks <= 0:
            return 0
        groups = range(len(self.spec.groups))
        return sum(min(blocks, self.spec.peak_pages(group, num_tokens, chunk_tokens)) for group in groups)

    def grow(self, table: PageTable, num_tokens: int) -> None:
        blocks = range(table.num_blocks, self.spec.blocks_for(num_tokens))
        for _ in blocks:
            for pages in table.pages:
                pages.append(self.allocator.allocate())
        if self.snapshots and blocks:
            self.snapshots.allocate(table)

    # Settling

    def publish(self, table: PageTable, num_settled: int) -> list[PageRef]:
        """Make the blocks that are now whole findable, and give their pages."""
        content, refs = table.content, []
        blocks = range(table.num_published, num_settled // self.spec.tokens_per_block)
        if blocks:
            content.hashes.extend(content.tokens, num_settled)
            table.num_published = blocks.stop
        for block in blocks:
            refs += self._publish_block(table, block, content.hashes.whole[block])
            self._offer_for_partial_reuse(content, block, content.hashes.whole[block], num_settled)
        if self.snapshots and blocks:
            refs += self._publish_pages(table, self.snapshots.settle(table, num_settled))
        return refs

    def slide(self, table: PageTable, num_settled: int) -> None:
        """Release the pages that have left their window."""
        if self.snapshots:
            self.snapshots.slide(table, num_settled)
        for group in self.spec.sliding_groups:
            pages = table.pages[group]
            for block in reversed(self.spec.skipped_blocks(group, num_settled)):
                if pages[block] == NO_PAGE:
                    break
                self.allocator.release([pages[block]])
                pages[block] = NO_PAGE

    # Leaving

    def retire(self, table: PageTable, num_settled: int) -> list[PageRef]:
        """Keep what a follow-up could use, the last partial block included. Gives the pages of a new snapshot."""
        content, block = table.content, table.num_published
        tokens = content.block_tokens(block, num_settled)
        if self._partial is not None and tokens:
            block_hash = digest(parent=content.hashes.parent_of(block), tokens=tokens.tobytes())
            self._publish_block(table, block, block_hash)
            self._offer_for_partial_reuse(content, block, block_hash, num_settled)
        refs = self._publish_pages(table, self.snapshots.take_last(table)) if self.snapshots else []
        self.retention.keep_last_window(table)
        return refs

    def suspend(self, table: PageTable, num_settled: int) -> None:
        """Prepare to match afresh. With a tier below, not even the partial block has to be recomputed."""
        content = table.content
        content.prefix = content.reusable_prefix()
        if self.snapshots:  # the state of a partial block would change under its key
            self._publish_pages(table, self.snapshots.take(table))
        elif self.allocator.spills and num_settled % self.spec.tokens_per_block:
            content.prefix = content.suspended_prefix(num_settled)
            self._publish_block(table, table.num_published, content.prefix.hashes[-1])
        self.retention.keep_last_window(table)

    def _publish_block(self, table: PageTable, block: int, block_hash: bytes) -> list[PageRef]:
        refs = [PageRef(group, block, block_hash, table.pages[group][block]) for group in self._groups]
        return self._publish_pages(table, refs)

    def _publish_pages(self, table: PageTable, refs: list[PageRef]) -> list[PageRef]:
        for ref in refs:
            self.retention.publish(table, ref)
        return refs

    def _offer_for_partial_reuse(self, content: Content, block: int, block_hash: bytes, end: int) -> None:
        if self._partial is not None:
            self._partial.add(content.hashes.parent_of(block), block_hash, content.block_tokens(block, end))
