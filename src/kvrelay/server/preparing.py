"""Makes requests' jobs off the event loop, for every HTTP API."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.datastructures import Headers

from kvrelay.frontend.frontend import CacheOptions, Extras, Frontend
from kvrelay.server.fields import GenerationFields
from kvrelay.server.models import ServedModel
from kvrelay.web.exchange import current_exchange

T = TypeVar("T")

SLOW_WORK_THREADS = 16


class Preparer:
    def __init__(self, frontend: Frontend, model: ServedModel) -> None:
        self.frontend = frontend
        self.model = model
        self._slow_work = ThreadPoolExecutor(SLOW_WORK_THREADS, "kvrelay-prepare")

    async def prepare(
        self, body: GenerationFields, headers: Headers, make: Callable[[Frontend, CacheOptions, Extras], T]
    ) -> T:
        if exchange := current_exchange.get():
            exchange.model = self.model.require(body.model)
        # Grammars and images can take seconds, and plain requests should not queue behind them.
        threads = self._slow_work if body.may_be_slow else None
        arguments = self.frontend, body.cache_options(headers), self._extras(body)
        return await asyncio.get_running_loop().run_in_executor(threads, make, *arguments)

    def _extras(self, body: GenerationFields) -> Extras:
        handoff = body.disaggregated_params
        return Extras(
            adapter=self.model.adapter(body.model),
            hands_off=handoff.request_type == "context_only",
            ticket=handoff.ticket() if handoff.request_type == "generation_only" else None,
            arrived_at=time.monotonic(),
        )
