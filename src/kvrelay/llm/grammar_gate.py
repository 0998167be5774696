"""Keeps a request from the scheduler while its grammar compiles, so that the others' steps go on meanwhile."""

from collections.abc import Callable
from typing import Any

from kvrelay.core.request import Failure, Request
from kvrelay.core.stats import Stats
from kvrelay.engine.engine import Engine

MAX_WAITING = 1024
"""Each is looked at in every step. Further requests go straight to the scheduler, and compile within a step."""


class GatedEngine(Engine):
    def __init__(self, prepare: Callable[[str], bool], max_queued: int, *parts: Any) -> None:
        """`prepare` never blocks, and says whether a grammar is compiled. `parts` are those of an `Engine`."""
        super().__init__(*parts)
        self._prepare, self._max_queued = prepare, max_queued
        self._waiting: dict[int, Request] = {}

    def submit(self, request: Request) -> None:
        if self._waiting and (queued := len(self._waiting) + self._scheduler.num_waiting) >= self._max_queued:
            message = f"{queued} requests are queued, which is max_queued_requests"
            self._refusals.append(Failure(request.id, "overloaded", message))
        elif self._is_ready(request) or len(self._waiting) >= MAX_WAITING:
            super().submit(request)
        else:
            self._waiting[request.id] = request

    def abort(self, request_id: int) -> None:
        if (request := self._waiting.pop(request_id, None)) and request.ticket:
            super().submit(request)  # since it is the scheduler that releases a hand-off
        super().abort(request_id)

    def abort_all(self) -> None:
        for request_id in list(self._waiting):
            self.abort(request_id)
        super().abort_all()

    def step(self) -> bool:
        for request in list(filter(self._is_ready, self._waiting.values())):
            super().submit(self._waiting.pop(request.id))
        return super().step()

    @property
    def is_idle(self) -> bool:
        return not self._waiting and super().is_idle

    def stats(self) -> Stats:
        stats = super().stats()
        stats.values["requests_waiting"] += len(self._waiting)
        return stats

    def _is_ready(self, request: Request) -> bool:
        return not request.params.grammar or self._prepare(request.params.grammar)
