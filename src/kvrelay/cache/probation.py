"""Keeps hits from collapsing when sliding-window conversations take turns in too small a cache.

Without its last window a prefix is worth nothing, so under plain eviction by age each returning conversation
would destroy the one that is due next, and all would miss. Instead, one that returns too late is put on
probation for a turn: its pages go first, and the others keep theirs.
"""

from collections import OrderedDict
from collections.abc import Sequence

from kvrelay.core.eviction import Priority
from kvrelay.core.retention import DEFAULT_PRIORITY

PROBATION = Priority(DEFAULT_PRIORITY - 0.5)
"""Just below the default, at a level that no request can ask for."""


class RecentPrompts:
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
