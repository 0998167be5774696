"""Follows which whole blocks can be found in the cache."""

from kvrelay.core.changes import Block, CacheChanges, short_hash
from kvrelay.core.layout import CacheSpec, PageRef
from kvrelay.engine.cache.pages import PageAllocator, PageKey
from kvrelay.engine.cache.table import Content


class ChangeTracker:
    """Reports only net changes. A router that saw a head leave and return would forget its tail."""

    def __init__(self, spec: CacheSpec, allocator: PageAllocator) -> None:
        self._spec, self._find = spec, allocator.find
        self._reported: set[PageKey] = set()
        self._published: dict[PageKey, tuple[Content, int]] = {}
        self._forgotten: list[PageKey] = []
        allocator.on_forget = self._forgotten.append

    def published(self, content: Content, ref: PageRef) -> None:
        is_whole = content.hashes.whole[ref.block : ref.block + 1] == [ref.block_hash]
        if is_whole and ref.block < content.shareable_blocks and ref.group in self._spec.attention_groups:
            self._published[ref.group, ref.block_hash] = content, ref.block

    def take(self) -> list[CacheChanges]:
        """One, or none if nothing has changed."""
        removed = [key for key in dict.fromkeys(self._forgotten) if key in self._reported and self._find(key) is None]
        stored = [key for key in self._published if key not in self._reported and self._find(key) is not None]
        blocks = [self._describe(key[0], *self._published[key]) for key in stored]
        self._reported.difference_update(removed)
        self._reported.update(stored)
        self._forgotten.clear()
        self._published.clear()
        names = [(group, short_hash(block_hash)) for group, block_hash in removed]
        return [CacheChanges(names, blocks)] if removed or stored else []

    def _describe(self, group: int, content: Content, block: int) -> Block:
        start, end = (each * self._spec.tokens_per_block for each in (block, block + 1))
        hashes, request = content.hashes.whole, content.request
        images = (each for each in request.images if each.start < end and start < each.end)
        return Block(
            group=group,
            hash=short_hash(hashes[block]),
            parent=short_hash(hashes[block - 1]) if block else None,
            tokens=content.tokens[start:end].tobytes(),
            window=self._spec.groups[group].window,
            adapter=request.adapter,
            tenant=content.tenant,
            images=tuple((each.digest.hex(), each.start - start) for each in images if each.digest),
            adapter_digest=content.traits.adapters[request.adapter] if request.adapter else None,
        )
