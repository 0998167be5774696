"""The order in which cached things are given up: lowest priority first, then oldest."""

import heapq
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import chain, count
from typing import Generic, NamedTuple, TypeVar

from kvrelay.core.retention import DEFAULT_PRIORITY

Clock = Callable[[], float]
Item = TypeVar("Item", int, str)


class Priority(NamedTuple):
    level: float = DEFAULT_PRIORITY
    expires_at: float = math.inf
    """When the level returns to the default, by the queue's clock."""


NORMAL = Priority()


class _Heap(Generic[Item]):
    """A min-heap with removal by item. Removed entries are skipped, and swept once they outnumber the rest."""

    def __init__(self) -> None:
        self._entries: list[tuple[float, int, Item]] = []
        self.live: dict[Item, tuple[float, int, Item]] = {}

    def put(self, item: Item, rank: float, age: int) -> None:
        entry = self.live[item] = (rank, age, item)
        heapq.heappush(self._entries, entry)
        if len(self._entries) > 2 * len(self.live) + 64:
            self._entries = list(self.live.values())
            heapq.heapify(self._entries)

    def first(self) -> tuple[float, int, Item]:
        while self.live.get(self._entries[0][2]) is not self._entries[0]:
            heapq.heappop(self._entries)
        return self._entries[0]


class EvictionQueue(Generic[Item]):
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._ages = count()
        self._normal: OrderedDict[Item, int] = OrderedDict()
        """Ages. Nearly all items are NORMAL, and a line is several times quicker than the heap that has the rest."""
        self._order: _Heap[Item] = _Heap()
        self._expiries: _Heap[Item] = _Heap()

    def __len__(self) -> int:
        return len(self._normal) + len(self._order.live)

    def __iter__(self) -> Iterator[Item]:
        return chain(self._normal, self._order.live)

    def push(self, item: Item, priority: Priority) -> None:
        """Make `item` the youngest of its priority."""
        if item in self._normal or item in self._order.live:
            self.discard(item)
        age = next(self._ages)
        if priority == NORMAL:
            self._normal[item] = age
            return
        self._order.put(item, priority.level, age)
        if priority.expires_at != math.inf:
            self._expiries.put(item, priority.expires_at, age)

    def discard(self, item: Item) -> None:
        if self._normal.pop(item, None) is None:
            self._order.live.pop(item, None)
            self._expiries.live.pop(item, None)

    def pop(self) -> Item:
        if self._order.live:
            self._expire()
            level, age, item = self._order.first()
            if not self._normal or (level, age) < (DEFAULT_PRIORITY, next(iter(self._normal.values()))):
                self.discard(item)
                return item
        return self._normal.popitem(last=False)[0]

    def _expire(self) -> None:
        while self._expiries.live and self._expiries.first()[0] <= self._clock():
            _, age, item = self._expiries.first()
            del self._expiries.live[item]
            self._order.put(item, DEFAULT_PRIORITY, age)
