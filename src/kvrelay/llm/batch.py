"""Runs many prompts to their ends, on the calling thread."""

from collections.abc import Iterable
from itertools import islice
from queue import SimpleQueue

from kvrelay.core.request import Output
from kvrelay.core.sampling import SamplingParams
from kvrelay.llm.frontend import CacheOptions, Extras, Frontend
from kvrelay.llm.generation import Delta, Generation, Result

Job = tuple[list[int], SamplingParams]


def run_batch(
    frontend: Frontend, jobs: Iterable[Job], cache: CacheOptions, extras: Extras, max_open: int
) -> list[Result]:
    """Keeps at most `max_open` jobs in the engine, so that a batch of any size fits its queue.

    The first failure, or Ctrl-C, cancels the rest.
    """
    batch = _Batch(frontend, cache, extras)
    unstarted = iter(jobs)
    try:
        while True:
            for job in islice(unstarted, max_open - len(batch.open)):
                batch.start(job)
            if not batch.open:
                return batch.results()
            batch.take_output()
    finally:
        batch.cancel()


class _Batch:
    def __init__(self, frontend: Frontend, cache: CacheOptions, extras: Extras) -> None:
        self._frontend = frontend
        self._cache = cache
        self._extras = extras
        self._outputs: SimpleQueue[Output] = SimpleQueue()
        self._results: dict[int, Result] = {}
        self.open: dict[int, tuple[Generation, list[Delta]]] = {}

    def start(self, job: Job) -> None:
        generation = self._frontend.start(*job, self._cache, self._outputs.put, self._extras)
        self.open[generation.request.id] = generation, []

    def take_output(self) -> None:
        output = self._outputs.get()  # if the engine dies, a failure arrives
        if output.request_id not in self.open:
            return  # it was on its way when a stop string ended the request
        generation, deltas = self.open[output.request_id]
        deltas.append(generation.accept(output))
        if deltas[-1].finish_reason:
            self._results[output.request_id] = generation.result(deltas)
            del self.open[output.request_id]

    def results(self) -> list[Result]:
        return [self._results[request_id] for request_id in sorted(self._results)]  # ids rise with each start

    def cancel(self) -> None:
        for generation, _ in self.open.values():
            generation.cancel()
