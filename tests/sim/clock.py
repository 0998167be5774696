"""The pool's event loop on a virtual clock, with no threads: a blocking call becomes a timer."""

import asyncio
from types import SimpleNamespace


class VirtualLoop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self._now = 0.0
        self._selector = SimpleNamespace(select=self._skip)

    def time(self):
        return self._now

    def sleep(self, seconds):
        self.call_later(seconds, self.stop)
        self.run_forever()

    def _skip(self, seconds):
        assert seconds is not None, "waiting for something that nothing will ever do"
        self._now += seconds

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass


class VirtualBackground:
    """Stands in for `kvrelay.pool.background.Background`."""

    def __init__(self, loop, store_delay, copy_delay):
        self.loop, self._store_delay, self._copy_delay = loop, store_delay, copy_delay
        self.errors = []
        self._tasks = set()

    def start(self, work):
        task = self.loop.create_task(work)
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

        def run():
            try:
                outcome, value = future.set_result, call()
            except AssertionError as violation:  # the pool would swallow it, as it does any fault of a store
                self.errors.append(violation)
                outcome, value = future.set_exception, violation
            except Exception as error:
                outcome, value = future.set_exception, error
            if not future.cancelled():
                outcome(value)

        self.loop.call_later(delay, run)
        return future
