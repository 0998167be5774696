"""Decides what a page is worth once its request has let go of it."""

import math
from collections import OrderedDict
from collections.abc import Sequence

from kvrelay.config.settings import KvCacheConfig
from kvrelay.core.eviction import NORMAL, Clock, Priority
from kvrelay.core.layout import CacheSpec, PageRef
from kvrelay.core.request import Request
from kvrelay.core.retention import DEFAULT_PRIORITY
from kvrelay.engine.cache.changes import ChangeTracker
from kvrelay.engine.cache.conversations import Conversations, Plan
from kvrelay.engine.cache.pages import PageAllocator
from kvrelay.engine.cache.table import Content, PageTable

PROBATION = Priority(DEFAULT_PRIORITY - 0.5)
"""Just below the default, at a level that no request can ask for."""


class RecentPrompts:
    """Keeps hits from collapsing when sliding-window conversations take turns in too small a cache.

    Without its last window a prefix is worth nothing, so under plain eviction by age each returning conversation
    would destroy the one that is due next, and all would miss. Instead, one that returns too late is put on
    probation for a turn: its pages go first, and the others keep theirs.
    """

    def __init__(self, max_prompts: int) -> None:
        self._max_prompts = max_prompts
        self._last_blocks: OrderedDict[bytes, None] = OrderedDict()

    def add(self, last_block: bytes) -> None:
        self._last_blocks[last_block] = None
        if len(self._last_blocks) > self._max_prompts:
            self._last_blocks.popitem(last=False)

    def came_too_late(self, missed_blocks: Sequence[bytes]) -> bool:
        """Whether a prompt ended in one of these blocks. Each is forgotten, so probation lasts one turn."""
        found = [block for block in missed_blocks if block in self._last_blocks]
        for block in found:
            del self._last_blocks[block]
        return bool(found)


class RetentionPolicy:
    """The reuse policy, `kv_cache_retention` and probation, applied to pages as they are published and reused."""

    def __init__(
        self,
        spec: CacheSpec,
        allocator: PageAllocator,
        config: KvCacheConfig,
        clock: Clock,
        changes: ChangeTracker | None,
    ) -> None:
        self._spec, self._allocator, self._clock = spec, allocator, clock
        self._reuses, self._changes = config.enable_block_reuse, changes
        self._policy = config.block_reuse_config.policy
        self._recent = RecentPrompts(allocator.capacity)
        self.conversations = Conversations(allocator, config.block_reuse_config.max_num_turns)

    def begin(self, request: Request) -> None:
        if self._policy == "per_conversation":
            self.conversations.begin(request)

    def resume(self, table: PageTable) -> None:
        """The request's hit is final, and it is about to compute."""
        if self._spec.sliding_groups:
            table.on_probation = self._recent.came_too_late(table.content.prefix.hashes[table.num_published :])

    def publish(self, table: PageTable, ref: PageRef) -> None:
        passing = self._policy != "all_reusable" and self.is_passing(table.content, ref)
        self._publish(table.content, ref, transient=passing)
        if table.on_probation and self._allocator.priority(ref.page) == NORMAL:
            self._allocator.set_priority(ref.page, PROBATION)
        self._apply_rule(table.content, ref)

    def publish_loaded(self, content: Content, refs: Sequence[PageRef]) -> None:
        """They serve a hit at once, so none is passing."""
        if not content.is_deleted:
            self._allocator.publish_new(refs, transient=not self._reuses, tenant=content.tenant)
            if self._changes:
                for ref in refs:
                    self._changes.published(content, ref)
        self._reward(content, refs)

    def reuse(self, content: Content, refs: Sequence[PageRef]) -> None:
        for ref in refs if self._reuses else ():
            self._allocator.keep(ref.page)
        self._reward(content, refs)

    def keep_last_window(self, table: PageTable) -> None:
        if self._reuses and self._policy != "all_reusable":
            for page in table.tails_first():
                self._allocator.keep(page)

    def end(self, request: Request, finished: PageTable | None) -> None:
        """`finished` is the table of a request that ran to its end."""
        if finished and self._spec.sliding_groups and not finished.on_probation:
            for last_block in finished.content.prefix.hashes[-1:]:
                self._recent.add(last_block)
        if self._policy == "per_conversation" and request.conversation_id is not None:
            self.conversations.end(request, self._plan(finished) if finished else None)

    def is_passing(self, content: Content, ref: PageRef) -> bool:
        """Whether the page slides by outside the window from which a follow-up to the prompt would resume."""
        spec, layers = self._spec, self._spec.groups[ref.group]
        if not layers.window or ref.block < spec.blocks_for(layers.sink_tokens):
            return False
        in_reply = ref.block >= content.prompt_length // spec.tokens_per_block
        return in_reply or ref.block in spec.skipped_blocks(ref.group, self._earliest_follow_up(content))

    def _publish(self, content: Content, ref: PageRef, *, transient: bool) -> None:
        if not content.is_deleted:
            key = ref.group, ref.block_hash
            self._allocator.publish(ref.page, key, transient=transient or not self._reuses, tenant=content.tenant)
            if self._changes:
                self._changes.published(content, ref)

    def _earliest_follow_up(self, content: Content) -> int:
        """With a draft head the last block's key covers the token after it, which a follow-up may not share."""
        return max(0, content.prompt_length - 1 - (self._spec.tokens_per_block if content.traits.max_drafts else 0))

    def _reward(self, content: Content, refs: Sequence[PageRef]) -> None:
        """Pages that serve a hit have proved their worth."""
        for ref in refs if self._spec.sliding_groups else ():
            if self._allocator.priority(ref.page) == PROBATION:
                self._allocator.set_priority(ref.page, NORMAL)
        for ref in refs if content.request.retention else ():
            self._apply_rule(content, ref)

    def _apply_rule(self, content: Content, ref: PageRef) -> None:
        retention, size = content.request.retention, self._spec.tokens_per_block
        rule = retention and retention.rule_for(ref.block * size, (ref.block + 1) * size, content.prompt_length)
        if rule:
            lasts = math.inf if rule.duration_ms is None else rule.duration_ms / 1000
            asked, current = Priority(rule.priority, self._clock() + lasts), self._allocator.priority(ref.page)
            is_protected = current.level > NORMAL.level and current.expires_at > self._clock()
            # One request cannot take away what another asked for.
            self._allocator.set_priority(ref.page, max(asked, current) if is_protected else asked)

    def _plan(self, table: PageTable) -> Plan | None:
        """The windows at the reply's end and at the prompt's, as a chat template may cut the reply from history."""
        spec, content = self._spec, table.content
        reply_end = table.num_published * spec.tokens_per_block
        plan = frozenset(
            (group, content.hashes.whole[block])
            for group in spec.sliding_groups
            for first, end in ((self._earliest_follow_up(content), content.prompt_length), (reply_end, reply_end))
            for block in range(spec.skipped_blocks(group, first).stop, end // spec.tokens_per_block)
            if block >= spec.blocks_for(spec.groups[group].sink_tokens)
        )
        return plan if all(self._allocator.find(key) is not None for key in plan) else None
