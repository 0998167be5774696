"""The threads that call into a store.

Mooncake spins a core for as long as a TCP transfer lasts. Over a slow link that would take the core from the model
that is racing it, so a call that lasts is given the lowest priority.
"""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from kvrelay.pool.stores.protocol import StoreError

T = TypeVar("T")

_PROMPT_SECONDS = 0.1
_LOWEST_PRIORITY = 19


class IndexCall(partial[T]):
    """Moves no pages, and so keeps its priority: on a busy host it would otherwise starve while requests wait."""


class _Thread:
    def __init__(self) -> None:
        self.executor = ThreadPoolExecutor(1, "kvrelay-store")
        self._id = self.executor.submit(threading.get_native_id)
        self.is_demoted = False

    def demote_unless_done(self, job: Future[Any]) -> None:
        if self._id.done() and not job.done():
            self.is_demoted = True
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, self._id.result(), _LOWEST_PRIORITY)  # on Linux, of this thread alone


class StoreThreads:
    """Used from the loop. A thread cannot raise its priority again, so one that was demoted is not used twice."""

    def __init__(self, loop: asyncio.AbstractEventLoop, limit: int) -> None:
        self._loop, self._limit = loop, limit
        self._all: set[_Thread] = set()
        self._idle: deque[_Thread] = deque()

    def call(self, work: Callable[[], T]) -> asyncio.Future[T]:
        thread = self._take()
        job = thread.executor.submit(work)
        job.add_done_callback(lambda _: self._idle.append(thread))
        if not isinstance(work, IndexCall):
            self._loop.call_later(_PROMPT_SECONDS, thread.demote_unless_done, job)
        return asyncio.wrap_future(job, loop=self._loop)

    def shutdown(self) -> None:
        for thread in self._all:
            thread.executor.shutdown(wait=False)

    def _take(self) -> _Thread:
        while self._idle:
            if not (thread := self._idle.pop()).is_demoted:
                return thread
            thread.executor.shutdown(wait=False)
            self._all.remove(thread)
        if len(self._all) >= self._limit:
            raise StoreError(f"{self._limit} calls are stuck")
        self._all.add(thread := _Thread())
        return thread
