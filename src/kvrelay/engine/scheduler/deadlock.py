"""Tells a request that waits for a page from one that will never get it."""

import math

from kvrelay.connector.values import PATIENCE_SECONDS
from kvrelay.core.eviction import Clock
from kvrelay.engine.cache.pages import PageAllocator
from kvrelay.engine.scheduler.handoffs import Handoffs
from kvrelay.engine.scheduler.loads import Loads
from kvrelay.engine.scheduler.saves import Saves

_LAST_CHANCE_SECONDS = 1.0
"""A server that was frozen wakes to find its transfers overdue, before they have had a moment in which to end."""


class DeadlockWatch:
    def __init__(self, allocator: PageAllocator, loads: Loads, saves: Saves, handoffs: Handoffs, clock: Clock) -> None:
        self._allocator, self._loads, self._saves, self._handoffs, self._clock = (
            allocator,
            loads,
            saves,
            handoffs,
            clock,
        )
        self._hopeless_since = math.inf

    def is_deadlocked(self, is_stuck: bool) -> bool:
        """Asked at every plan. Stuck is when nothing runs, and a request has no page."""
        if not is_stuck or self._a_transfer_may_end():
            self._hopeless_since = math.inf
            return False
        self._hopeless_since = min(self._hopeless_since, self._clock())
        return self._clock() >= self._hopeless_since + _LAST_CHANCE_SECONDS

    def explain(self) -> str:
        held, capacity = self._allocator.num_held, self._allocator.capacity
        return (
            f"deadlock: the request needs a KV page, but {held} of {capacity} are held and "
            f"nothing can run; the connector has not ended {len(self._loads)} loads and {len(self._saves)} saves "
            f"within {PATIENCE_SECONDS:.0f} s"
        )

    def _a_transfer_may_end(self) -> bool:
        return self._saves.any_may_end() or bool(self._handoffs.holds) or len(self._loads) > len(self._loads.overdue())
