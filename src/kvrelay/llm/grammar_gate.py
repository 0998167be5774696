"""Keeps a request from the scheduler while its grammar compiles, so that the others' steps go on meanwhile."""

from collections.abc import Callable
from typing import Any

from kvrelay.core.request import Request
from kvrelay.engine.engine import Engine

MAX_WAITING = 1024
"""Further requests go straight to the scheduler's queue, which has the bound that clients are told of."""


class GatedEngine(Engine):
    def __init__(self, prepare: Callable[[str], bool], *parts: Any) -> None:
        """`prepare` never blocks, and says whether a grammar is compiled. `parts` are those of an `Engine`."""
        super().__init__(*parts)
        self._prepare = prepare
        self._waiting: dict[int, Request] = {}

    def submit(self, request: Request) -> None:
        if self._is_ready(request) or len(self._waiting) >= MAX_WAITING:
            super().submit(request)
        else:
            self._waiting[request.id] = request

    def abort(self, request_id: int) -> None:
        self._waiting.pop(request_id, None)
        super().abort(request_id)

    def abort_all(self) -> None:
        self._waiting.clear()
        super().abort_all()

    def step(self) -> bool:
        for request in list(filter(self._is_ready, self._waiting.values())):
            super().submit(self._waiting.pop(request.id))
        return super().step()

    @property
    def is_idle(self) -> bool:
        return not self._waiting and super().is_idle

    def _is_ready(self, request: Request) -> bool:
        return not request.params.grammar or self._prepare(request.params.grammar)
