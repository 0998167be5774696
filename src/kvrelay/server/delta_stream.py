"""Carries one request's outputs from the engine client's thread into the event loop."""

import asyncio
from contextlib import suppress
from typing import Self

from kvrelay.core.request import Failure, Output
from kvrelay.core.sampling import SamplingParams
from kvrelay.llm.frontend import NO_EXTRAS, CacheOptions, Extras, Frontend
from kvrelay.llm.generation import Delta

MAX_UNREAD_TOKENS = 4096


class DeltaStream:
    """Submits a request, and iterates over its deltas. Close it, or the engine carries on for nobody."""

    def __init__(
        self,
        frontend: Frontend,
        prompt: list[int],
        params: SamplingParams,
        cache: CacheOptions,
        extras: Extras = NO_EXTRAS,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._unread: asyncio.Queue[Output] = asyncio.Queue()
        self._finished = False
        self.generation = frontend.start(prompt, params, cache, self._deliver, extras)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        if self._finished:
            raise StopAsyncIteration
        delta = self.generation.accept(await self._unread.get())
        self._finished = delta.finish_reason is not None
        return delta

    def close(self) -> None:
        self.generation.cancel()

    def _deliver(self, output: Output) -> None:
        with suppress(RuntimeError):  # the loop has closed, on the way out
            self._loop.call_soon_threadsafe(self._enqueue, output)

    def _enqueue(self, output: Output) -> None:
        # The engine cannot wait for one reader, so a reader that falls far behind is dropped.
        if self._unread.qsize() >= MAX_UNREAD_TOKENS:
            self.close()
            output = Failure(output.request_id, "overloaded", f"the client fell {MAX_UNREAD_TOKENS} tokens behind")
        self._unread.put_nowait(output)
