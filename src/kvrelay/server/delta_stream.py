"""Carries requests' outputs from the engine client's thread into the event loop."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Self

from kvrelay.core.request import Failure, Output
from kvrelay.core.sampling import SamplingParams
from kvrelay.llm.frontend import NO_EXTRAS, CacheOptions, Extras, Frontend
from kvrelay.llm.generation import Delta, Generation

MAX_UNREAD_TOKENS = 4096
MAX_UNREAD_TOKENS_EACH = 64
"""The limit for so many requests at once that a few steps would exceed the other."""


class MergedStream:
    """Iterates over several requests' deltas as they come, each with its request's index.

    Close it, or the engine carries on for nobody.
    """

    def __init__(self, frontend: Frontend) -> None:
        self.generations: list[Generation] = []
        self._frontend = frontend
        self._loop = asyncio.get_running_loop()
        self._unread: asyncio.Queue[tuple[int, Output]] = asyncio.Queue()
        self._open: set[int] = set()

    def submit(
        self, prompt: list[int], params: SamplingParams, cache: CacheOptions, extras: Extras = NO_EXTRAS
    ) -> None:
        index = len(self.generations)
        self.generations.append(self._frontend.start(prompt, params, cache, partial(self._deliver, index), extras))
        self._open.add(index)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, Delta]:
        while self._open:
            index, output = await self._unread.get()
            # A token may have been on its way when a stop string ended its request.
            if index in self._open or isinstance(output, Failure):
                delta = self.generations[index].accept(output)
                if delta.finish_reason:
                    self._open.remove(index)
                return index, delta
        raise StopAsyncIteration

    def close(self) -> None:
        for generation in self.generations:
            generation.cancel()

    def _deliver(self, index: int, output: Output) -> None:
        with suppress(RuntimeError):  # the loop has closed, on the way out
            self._loop.call_soon_threadsafe(self._enqueue, index, output)

    def _enqueue(self, index: int, output: Output) -> None:
        # The engine cannot wait for one reader, so a reader that falls far behind is dropped.
        limit = max(MAX_UNREAD_TOKENS, MAX_UNREAD_TOKENS_EACH * len(self.generations))
        if self._unread.qsize() >= limit:
            self.close()
            output = Failure(output.request_id, "overloaded", f"the client fell {limit} tokens behind")
        self._unread.put_nowait((index, output))


class DeltaStream:
    """Submits one request, and iterates over its deltas. It too must be closed."""

    def __init__(
        self,
        frontend: Frontend,
        prompt: list[int],
        params: SamplingParams,
        cache: CacheOptions,
        extras: Extras = NO_EXTRAS,
    ) -> None:
        self._merged = MergedStream(frontend)
        self._merged.submit(prompt, params, cache, extras)
        [self.generation] = self._merged.generations

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        _, delta = await anext(self._merged)
        return delta

    def close(self) -> None:
        self._merged.close()
