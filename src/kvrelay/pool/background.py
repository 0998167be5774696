"""Where the pool's work runs. One event loop owns all its state; threads only make the calls that block."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from kvrelay.pool.store_threads import StoreThreads

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_INDEX_CALLS = 8
MAX_DATA_CALLS = 16
MAX_COPIES = 8


class Background:
    """The simulator swaps this for one with a virtual clock and no threads."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        # Separate, so that calls stuck in the store cannot keep pages from being let go.
        self._store_threads = StoreThreads(self.loop, MAX_INDEX_CALLS + MAX_DATA_CALLS)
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
    return [queue.popleft() for _ in range(len(queue))]


async def _cancel_others() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
