"""The recurrent state of a hybrid model's requests, and the places at which it is kept for reuse.

A block in which a chunk ends has pages of state. They hold the state after the block's last computed token, so if the
chunk ends where the block does, they never change again. They are a *snapshot* once they are published.
"""

from array import array

from kvrelay.core.layout import CacheSpec, PageRef
from kvrelay.core.retention import DEFAULT_PRIORITY, LONG_TOKENS, Retention
from kvrelay.engine.cache.pages import PageAllocator
from kvrelay.engine.cache.table import Content, PageTable

TEMPLATE_TOKENS = 8
"""A prompt may end in so many tokens that a chat template leaves out of the next turn, such as an opened thought."""
_KV_BETWEEN = 4
"""Between two snapshots that nothing calls for lie this many times their bytes of KV."""
_LEAST_TOKENS_BETWEEN = 1024
_MAX_WANTED = 8
"""For one request, since each costs it a step."""


class Snapshots:
    def __init__(self, spec: CacheSpec, allocator: PageAllocator) -> None:
        self._allocator, self._groups, self._size = allocator, spec.state_groups, spec.tokens_per_block
        blocks = _KV_BETWEEN * len(spec.state_groups) // len(spec.attention_groups)
        self._tokens_between = max(_LEAST_TOKENS_BETWEEN, blocks * self._size)

    # Placing

    def plan(self, content: Content, hit: int, seen: int) -> None:
        """A request resumes at token `hit`, and the KV of its first `seen` tokens has been computed before."""
        if content.snapshots_wanted:  # it was preempted, and has seen its own
            return
        last = content.snapshot_at = self._floor(max(0, content.prompt_length - min(TEMPLATE_TOKENS, self._size)))
        self.want(content, last, lasts=self._outlasts_its_turn(hit, last))
        self.want(content, hit)  # in case its load fails
        if content.request.hands_off:
            self.want(content, content.prompt_length - 1, lasts=False)
        if self.is_missing(hit, seen):  # prompts branch there, and others are likely to
            self.want(content, seen)
        for rule in (content.request.retention or Retention()).token_range_retention_configs:
            if rule.priority > DEFAULT_PRIORITY:  # its KV would be kept for nothing without one
                self.want(content, min(rule.token_end or last, last))

    def is_missing(self, hit: int, seen: int) -> bool:
        """Whether the KV reaches further beyond the hit than it does in any next turn."""
        return seen > hit + self._size

    def want(self, content: Content, position: int, *, lasts: bool = True) -> None:
        """At the last block's end that is not beyond `position`. Unless it `lasts`, a later turn supersedes it."""
        wanted, place = content.snapshots_wanted, self._floor(position)
        if place in wanted or len(wanted) < _MAX_WANTED:
            wanted[place] = lasts or wanted.get(place, False)

    def is_for_one_turn(self, content: Content, ref: PageRef) -> bool:
        """Whether this is the first page of a new snapshot that does not last."""
        if ref.group != self._groups.start or content.snapshots_wanted.get((ref.block + 1) * self._size, True):
            return False
        return self._allocator.priority(ref.page).level <= DEFAULT_PRIORITY

    def clip(self, content: Content, start: int, num_tokens: int) -> int:
        """How many of the tokens from `start` on to compute in one chunk, so that it ends where state can be kept."""
        end = start + num_tokens
        places = [*content.snapshots_wanted, *([self._floor(end)] if end < len(content.tokens) else [])]
        return min((place for place in places if start < place < end), default=end) - start

    def _outlasts_its_turn(self, start: int, end: int) -> bool:
        """A long run may be a document with a short question. And short turns must leave sparse snapshots too."""
        return end - start >= LONG_TOKENS or start // self._tokens_between < end // self._tokens_between

    def _floor(self, position: int) -> int:
        return position // self._size * self._size

    # Holding

    def allocate(self, table: PageTable) -> None:
        """For the table's last block."""
        table.states[table.num_blocks - 1] = array("i", [self._allocator.allocate() for _ in self._groups])

    def settle(self, table: PageTable, num_settled: int) -> list[PageRef]:
        """A chunk has ended. Gives the pages of a snapshot, if one is to be published there."""
        if num_settled % self._size:
            return []
        table.whole_state = num_settled // self._size - 1
        is_due = num_settled - table.last_snapshot >= self._tokens_between
        return self.take(table) if is_due or num_settled in table.content.snapshots_wanted else []

    def take(self, table: PageTable, least_gain: int = 1) -> list[PageRef]:
        """The state at the last whole block, if it is held, and lies so many blocks beyond the last snapshot."""
        block = table.whole_state
        if block not in table.states or block + 1 - table.last_snapshot // self._size < least_gain:
            return []
        table.last_snapshot = (block + 1) * self._size
        return self.refs(table, block)

    def take_last(self, table: PageTable) -> list[PageRef]:
        """At the end of a reply, if a next turn would otherwise compute more than two blocks of it."""
        before = table.last_snapshot
        if refs := self.take(table, least_gain=2):
            self.want(table.content, table.last_snapshot, lasts=self._outlasts_its_turn(before, table.last_snapshot))
        return refs

    def refs(self, table: PageTable, block: int) -> list[PageRef]:
        pages = zip(self._groups, table.states[block], strict=True)
        return [PageRef(group, block, table.content.hashes.whole[block], page) for group, page in pages]

    def slide(self, table: PageTable, num_settled: int) -> None:
        """Release the states that no chunk reads any more, but for the one from which a follow-up would resume."""
        current, last_whole = (num_settled - 1) // self._size, (len(table.content.tokens) - 1) // self._size - 1
        for block in [block for block in table.states if block < current and block != last_whole]:
            self._allocator.release(table.states.pop(block))
