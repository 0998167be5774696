"""Tells a request that waits for a page from one that will never get it."""

import math

from kvrelay.cache.pages import PagePool
from kvrelay.connector.values import PATIENCE_SECONDS
from kvrelay.core.eviction import Clock
from kvrelay.scheduler.handoffs import Handoffs
from kvrelay.scheduler.loads import Loads
from kvrelay.scheduler.saves import Saves

_LAST_CHANCE_SECONDS = 1.0
"""A server that was frozen wakes to find its transfers overdue, before they have had a moment in which to end."""


class DeadlockWatch:
    def __init__(self, pool: PagePool, loads: Loads, saves: Saves, handoffs: Handoffs, clock: Clock) -> None:
        self._pool, self._loads, self._saves, self._handoffs, self._clock = pool, loads, saves, handoffs, clock
        self._hopeless_since = math.inf

    def is_deadlocked(self, is_stuck: bool) -> bool:
        """Asked at every plan. Stuck is when nothing runs, and a request has no page."""
        if not is_stuck or self._a_transfer_may_end():
            self._hopeless_since = math.inf
            return False
        self._hopeless_since = min(self._hopeless_since, self._clock())
        return self._clock() >= self._hopeless_since + _LAST_CHANCE_SECONDS

    def explain(self) -> str:
        return (
            f"deadlock: the request needs a KV page, but {self._pool.num_held} of {self._pool.capacity} are held and "
            f"nothing can run; the connector has not ended {len(self._loads)} loads and {len(self._saves)} saves "
            f"within {PATIENCE_SECONDS:.0f} s"
        )

    def _a_transfer_may_end(self) -> bool:
        return self._saves.any_may_end() or bool(self._handoffs.holds) or len(self._loads) > len(self._loads.overdue())
