"""Carries requests' outputs from the engine client's thread into the event loop."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Self

from kvrelay.core.record import Outcome, Record
from kvrelay.core.request import Failure, Output
from kvrelay.errors import OverloadedError, RequestError
from kvrelay.frontend.frontend import Frontend, Job
from kvrelay.frontend.generation import Delta, Generation
from kvrelay.frontend.loop_calls import call_in_loop
from kvrelay.web.exchange import current_exchange

MAX_UNREAD_TOKENS = 4096
MAX_UNREAD_TOKENS_EACH = 64
"""The limit for so many requests at once that a few steps would exceed the other."""
TURN_S_EACH, MAX_TURN_S = 0.0003, 0.005
"""How long a reader with a backlog keeps the event loop, by its open choices.

A turn for each token would leave many choices behind, and long turns would keep new requests out of a busy server.
"""


class MergedStream:
    """Iterates over several requests' deltas as they come, each with its request's index.

    Close it, or the engine carries on for nobody.
    """

    def __init__(self, frontend: Frontend) -> None:
        self.generations: dict[int, Generation] = {}
        """By index, which follows the order of `submit`. A request that waits for another is not here yet."""
        self._frontend, self._metrics = frontend, frontend.metrics
        self._records: dict[int, Record] = {}
        self._loop = asyncio.get_running_loop()
        self._unread: deque[tuple[int, Output]] = deque()
        self._arrival: asyncio.Future[None] | None = None
        self._count = 0
        self._open: set[int] = set()
        self._waiting: dict[int, dict[int, Job]] = {}
        """By the index of the request that each waits for, and then by its own."""
        self._turn_began = time.monotonic()

    def submit(self, choices: Sequence[Job], *, first_leads: bool = False) -> None:
        """Takes one prompt's choices.

        If the first leads, the others start at its first token, find the prompt in the cache, and share its scores.
        """
        first, self._count = self._count, self._count + len(choices)
        for index, job in enumerate(choices, first):
            if first_leads and index > first:
                self._waiting.setdefault(first, {})[index] = job
            else:
                self._start(index, job)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, Delta]:
        while self._open:
            if not self._unread:
                self._arrival = self._loop.create_future()
                await self._arrival
                self._turn_began = time.monotonic()
            elif time.monotonic() - self._turn_began >= min(TURN_S_EACH * len(self._open), MAX_TURN_S):
                await asyncio.sleep(0)
                self._turn_began = time.monotonic()
            index, output = self._unread.popleft()
            # A token may have been on its way when a stop string ended its request.
            if index in self._open or isinstance(output, Failure):
                delta = self._accept(index, output)
                for later, job in self._waiting.pop(index, {}).items():
                    self._start(later, job).prompt_logprobs = self.generations[index].prompt_logprobs
                return index, delta
        raise StopAsyncIteration

    def close(self) -> None:
        self._cancel("cancelled")

    def _cancel(self, outcome: Outcome) -> None:
        self._waiting.clear()
        for index, generation in self.generations.items():
            generation.cancel()
            self._end(index, outcome)

    def _start(self, index: int, job: Job) -> Generation:
        record = self._records[index] = self._metrics.begin(job.extras.adapter, len(job.prompt), job.extras.arrived_at)
        if exchange := current_exchange.get():
            exchange.records.append(record)
        deliver = self._metrics.observing(record, partial(call_in_loop, self._loop, self._enqueue, index))
        try:
            self.generations[index] = self._frontend.start(job, deliver)
        except Exception as error:
            self._metrics.end(record, _outcome_of(error))
            raise
        self._open.add(index)
        return self.generations[index]

    def _accept(self, index: int, output: Output) -> Delta:
        try:
            delta = self.generations[index].accept(output)
        except Exception as error:
            self._end(index, _outcome_of(error))
            raise
        if delta.finish_reason:
            self._open.remove(index)
            self._end(index, delta.finish_reason)
        return delta

    def _end(self, index: int, outcome: Outcome) -> None:
        miss = self.generations[index].any_cache_miss
        self._metrics.end(self._records[index], outcome, miss.reason if miss else None)

    def _enqueue(self, index: int, output: Output) -> None:
        # The engine cannot wait for one reader, so a reader that falls far behind is dropped.
        limit = max(MAX_UNREAD_TOKENS, MAX_UNREAD_TOKENS_EACH * self._count)
        if len(self._unread) >= limit:
            self._cancel("overloaded")
            output = Failure(output.request_id, "overloaded", f"the client fell {limit} tokens behind")
        self._unread.append((index, output))
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)


def _outcome_of(error: Exception) -> Outcome:
    if isinstance(error, RequestError):
        return "invalid"
    return "overloaded" if isinstance(error, OverloadedError) else "error"
