"""Bounded host memory through which pages pass on their way to or from a store."""

import asyncio
from collections import deque
from collections.abc import Iterable


class Staging:
    """Cells of one page each, known by their address."""

    def __init__(self, cells: Iterable[int]) -> None:
        # The most recently used go out first, so that memory which is never needed is never touched.
        self._free = list(cells)[::-1]
        self._max_set_aside = len(self._free) // 2
        self._set_aside: deque[int] = deque()
        self._has_free = asyncio.Event()

    @property
    def num_set_aside(self) -> int:
        return len(self._set_aside)

    async def take(self, count: int) -> list[int]:
        """At least one cell, and at most `count`."""
        while not self._free:
            self._has_free.clear()
            await self._has_free.wait()
        return [self._free.pop() for _ in range(min(count, len(self._free)))]

    def give_back(self, cells: Iterable[int]) -> None:
        self._free.extend(cells)
        self._has_free.set()

    def set_aside(self, cells: Iterable[int]) -> None:
        """For cells that a call which was given up may still use.

        Past the bound the oldest return to service, or a few faults would end all transfers. That can cost a hit but
        not an answer: checksums are taken and verified in the KV page, never here.
        """
        self._set_aside.extend(cells)
        self.give_back([self._set_aside.popleft() for _ in range(len(self._set_aside) - self._max_set_aside)])
