"""The pool's event loop on a virtual clock, with no threads: a blocking call becomes a timer."""

import asyncio
from heapq import heapify, heappop, heappush

_RESOLUTION = 1e-9
_MANY_TIMERS = 100


class _Call(list):
    """A callback and its arguments, or empty once it is cancelled."""

    __slots__ = ()
    cancel = list.clear


class _Timer(float):
    """A time, so that the heap compares timers without calling into Python."""

    __slots__ = ("call", "loop")

    def cancel(self):
        if self.call:
            self.call.clear()
            if self.loop:
                self.loop._num_cancelled += 1


class VirtualLoop(asyncio.BaseEventLoop):
    """Makes calls in the order that asyncio does, even those due together, but has no I/O, contexts or debug mode."""

    def __init__(self):
        super().__init__()
        self._now = 0.0
        self._calls, self._timers, self._num_cancelled = [], [], 0

    def time(self):
        return self._now

    def sleep(self, seconds):
        self.call_later(seconds, self.stop)
        self.run_forever()

    def call_soon(self, callback, *arguments, context=None):
        call = _Call((callback, arguments))
        self._calls.append(call)
        return call

    call_soon_threadsafe = call_soon

    def call_later(self, delay, callback, *arguments, context=None):
        return self._add_timer(self._now + delay, callback, arguments)

    def call_at(self, when, callback, *arguments, context=None):
        return self._add_timer(when, callback, arguments)

    def create_future(self):
        return asyncio.Future(loop=self)

    get_debug = bool  # gives False, and every new future asks

    def _add_timer(self, when, callback, arguments):
        timer = _Timer(when)
        timer.call, timer.loop = _Call((callback, arguments)), self
        heappush(self._timers, timer)
        return timer

    def _run_once(self):
        timers = self._timers
        while True:
            if self._num_cancelled:
                self._drop_cancelled()
            calls, self._calls = self._calls, []
            if not calls and not self._stopping:
                assert timers, "waiting for something that nothing will ever do"
                if timers[0] > self._now:
                    self._now += timers[0] - self._now
            end = self._now + _RESOLUTION
            while timers and timers[0] < end:
                timer = heappop(timers)
                timer.loop = None
                self._num_cancelled -= not timer.call
                calls.append(timer.call)
            for call in calls:
                if call:
                    try:
                        call[0](*call[1])
                    except Exception as error:
                        self.call_exception_handler({"message": "a callback failed", "exception": error})
            if self._stopping:
                return

    def _drop_cancelled(self):
        timers = self._timers
        if len(timers) > _MANY_TIMERS and 2 * self._num_cancelled > len(timers):
            timers[:], self._num_cancelled = [timer for timer in timers if timer.call], 0
            heapify(timers)
        while timers and not timers[0].call:
            heappop(timers)
            self._num_cancelled -= 1


class VirtualBackground:
    """Stands in for `kvrelay.pool.background.Background`."""

    def __init__(self, loop, store_delay, copy_delay):
        self.loop, self._store_delay, self._copy_delay = loop, store_delay, copy_delay
        self.errors = []
        self._tasks = set()

    def start(self, work):
        task = asyncio.Task(work, loop=self.loop)
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    def wait(self, task):
        return self.loop.run_until_complete(task)

    def call_store(self, call):
        return self._later(self._store_delay(), call)

    def copy(self, call):
        return self._later(self._copy_delay(), call)

    def stop(self):
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            self.loop.sleep(0)

    def _ended(self, task):
        self._tasks.remove(task)
        if not task.cancelled() and task.exception():
            self.errors.append(task.exception())

    def _later(self, delay, call):
        """The call takes effect when its time is up, even if its caller has given up by then."""
        future = self.loop.create_future()
        self.loop.call_later(delay, self._run, call, future)
        return future

    def _run(self, call, future):
        try:
            outcome, value = future.set_result, call()
        except AssertionError as violation:  # the pool would swallow it, as it does any fault of a store
            self.errors.append(violation)
            outcome, value = future.set_exception, violation
        except Exception as error:
            outcome, value = future.set_exception, error
        if not future.cancelled():
            outcome(value)
