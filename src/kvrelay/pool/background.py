"""Where the pool's work runs. One event loop owns all its state; threads only make the calls that block."""

import asyncio
import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from kvrelay.pool.stores.base import StoreError

log = logging.getLogger(__name__)

T = TypeVar("T")

_PROMPT_SECONDS = 0.1
_LOWEST_PRIORITY = 19

MAX_INDEX_CALLS = 8
MAX_DATA_CALLS = 16
MAX_COPIES = 8
_MAX_STORE_CALLS = MAX_INDEX_CALLS + MAX_DATA_CALLS + 1
"""The last is for steering."""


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
    """The threads that call into a store. Used from the loop.

    Mooncake spins a core for as long as a TCP transfer lasts. Over a slow link that would take the core from the model
    that is racing it, so a call that lasts is given the lowest priority. A thread cannot raise its priority again, so
    one that was demoted is not used twice.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, limit: int, *, demotes: bool = True) -> None:
        self._loop, self._limit, self._demotes = loop, limit, demotes
        self._all: set[_Thread] = set()
        self._idle: deque[_Thread] = deque()

    def call(self, work: Callable[[], T]) -> asyncio.Future[T]:
        thread = self._take()
        job = thread.executor.submit(work)
        job.add_done_callback(lambda _: self._idle.append(thread))
        if self._demotes and not isinstance(work, IndexCall):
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


class Background:
    """The simulator swaps this for one with a virtual clock and no threads."""

    def __init__(self, *, demotes: bool = True) -> None:
        self.loop = asyncio.new_event_loop()
        # Separate, so that calls stuck in the store cannot keep pages from being let go.
        self._store_threads = StoreThreads(self.loop, _MAX_STORE_CALLS, demotes=demotes)
        self._copy_threads = ThreadPoolExecutor(MAX_COPIES, "kvrelay-copy")
        self._thread = threading.Thread(target=self.loop.run_forever, name="kvrelay-pool", daemon=True)
        self._thread.start()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """From any thread. Work begins in the order in which it was started."""
        future = asyncio.run_coroutine_threadsafe(work, self.loop)
        future.add_done_callback(self.report)
        return future

    def wait(self, future: Future[T]) -> T:
        """From the engine's thread, for work that has a deadline of its own."""
        return future.result()

    def call_store(self, call: Callable[[], T]) -> asyncio.Future[T]:
        return self._store_threads.call(call)

    def copy(self, call: Callable[[], T]) -> asyncio.Future[T]:
        return self.loop.run_in_executor(self._copy_threads, call)

    def report(self, future: Future[Any]) -> None:
        if not future.cancelled() and (error := future.exception()):
            log.error("the pool's background work failed", exc_info=error)

    def stop(self) -> None:
        self.wait(self.start(_cancel_others()))
        self._copy_threads.shutdown()
        self._store_threads.shutdown()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()


def drain(queue: deque[T]) -> list[T]:
    """For the engine's thread to take what the loop has appended so far."""
    return [queue.popleft() for _ in range(len(queue))] if queue else []


async def _cancel_others() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
