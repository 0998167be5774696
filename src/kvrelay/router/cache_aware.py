"""Sends a request where its first token should come soonest. Costs are in tokens of prefill.

It learns what each server holds from the requests that it has sent there, so it needs nothing of the engine.
"""

import math
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic

from kvrelay.core.affinity import keeps_affinity
from kvrelay.core.eviction import Clock
from kvrelay.router.placement import Job, Placement, S
from kvrelay.router.prefix_index import PrefixIndex
from kvrelay.router.prompt import Prompt
from kvrelay.router.server_model import ServerModel

MAX_KEYS = 1 << 18
"""Of all devices together, and as many again of the pool."""
MAX_FORKS = 4096
WORK_WEIGHT = 6
"""A wait delays one request, but work that is done again also delays those behind it."""
COPY_COST = 3
"""A second copy of a token, even from the pool, evicts one that a later request may want."""
OPEN_REQUEST_COST = 32
"""A running reply takes a little of every step."""
FORKS_PER_COPY = 16
"""Another copy of a prefix counts as free once each copy has begun this many different prompts of late."""
CACHE_MARGIN = 1.5
"""Lengths are guesses, and to forget a prefix that a device still has costs more than to believe in one it lost."""
MIN_TIMED_TOKENS = 256
SPEED_DECAY = 0.99


@dataclass(frozen=True, slots=True)
class _Attempt:
    prompt: Prompt
    is_streamed: bool
    model: ServerModel
    held: int
    """How many of the prompt's keys the device had."""
    known: int
    """How many the fleet had."""
    work: int
    queue: float
    sent_at: float


class CacheAware(Generic[S]):
    def __init__(self, clock: Clock = time.monotonic) -> None:
        self._clock = clock
        self._models: dict[S, ServerModel] = {}
        self._computed = PrefixIndex()
        """By any server, and so perhaps in the pool."""
        self._forks: OrderedDict[int, float] = OrderedDict()
        """How many different prompts have gone on from a key of late."""
        self._tokens_per_s = 0.0
        """The best recent speed of a prefill, or 0 before the first."""
        self._written = 0

    @property
    def num_keys(self) -> int:
        return len(self._computed) + sum(len(model.device) for model in self._models.values())

    def place(self, candidates: Sequence[S], job: Job) -> Placement[S]:
        prompt, now = job.prompt, self._clock()
        known = self._computed.match(prompt, len(prompt.keys))
        held = {server: self._model(server).device.match(prompt, known) for server in candidates}
        server = self._cheapest(prompt, known, held, now)
        model = self._models[server]
        missing, new = _split(prompt, held[server], known)
        work, queue = round(missing * model.pool_cost) + new, model.queue(now, self._tokens_per_s)
        attempt = _Attempt(prompt, job.is_streamed, model, held[server], known, work, queue, now)
        # At once, so that requests which arrive together with one prefix find each other.
        model.enqueue(work, job.is_streamed, now, self._tokens_per_s)
        model.device.add(prompt)
        model.written += missing + new
        self._computed.add(prompt)
        return Placement(server, partial(self._settle, server, attempt))

    def suggest(self, conversation: str, server: S) -> None:
        """The prompt says more than a name does."""

    def forget(self, server: S) -> None:
        self._models.pop(server, None)

    def _model(self, server: S) -> ServerModel:
        model = self._models.get(server)
        if model is None or model.restarts != server.restarts:
            model = self._models[server] = ServerModel(server)
        return model

    def _cheapest(self, prompt: Prompt, known: int, held: dict[S, int], now: float) -> S:
        mean_load = math.ceil(sum(server.load for server in held) / len(held))
        # The requests to come share the price of copying a hot prefix.
        forks = self._forks.get(prompt.keys[known - 1], 0) if known else 0
        copies = max(1, sum(count == known for count in held.values()))
        share = max(0, 1 - forks / copies / FORKS_PER_COPY)

        def cost(server: S) -> tuple[float, float]:
            model, (missing, new) = self._models[server], _split(prompt, held[server], known)
            wait = model.queue(now, self._tokens_per_s) + OPEN_REQUEST_COST * server.load
            turnover = model.written / server.cache_tokens  # new tokens should evict the fleet's oldest
            return wait + share * missing * (WORK_WEIGHT * model.pool_cost + COPY_COST) + new * turnover, turnover

        return min((server for server in held if keeps_affinity(server.load, mean_load)), key=cost)

    def _settle(self, server: S, attempt: _Attempt, has_begun: bool) -> None:
        model, keys = attempt.model, attempt.prompt.keys
        model.dequeue(attempt.work, attempt.is_streamed)
        missing, new = _split(attempt.prompt, attempt.held, attempt.known)
        if not has_begun:  # only now does anything make room for it, so a refused prompt displaces nothing
            model.device.remove(keys[attempt.held :])
            model.written = max(0, model.written - missing - new)
            self._computed.remove(keys[attempt.known :])
            return
        model.device.trim(MAX_KEYS // max(1, len(self._models)), CACHE_MARGIN * server.cache_tokens)
        self._computed.trim(MAX_KEYS, math.inf)
        self._learn_speeds(attempt, missing, new)
        if 0 < attempt.known < len(keys) - 1:  # a last key is cut short, so each turn of one conversation has its own
            self._note_fork(keys[attempt.known - 1])
        self._age(missing + new, server.cache_tokens)

    def _learn_speeds(self, attempt: _Attempt, missing: int, new: int) -> None:
        seconds = self._clock() - attempt.sent_at
        if missing >= max(new, MIN_TIMED_TOKENS):
            if attempt.is_streamed and self._tokens_per_s and not attempt.queue:
                attempt.model.note_pool_cost((seconds * self._tokens_per_s - new) / missing)
        elif new >= MIN_TIMED_TOKENS and seconds > 0:
            self._tokens_per_s = max(new / seconds, self._tokens_per_s * SPEED_DECAY)

    def _note_fork(self, key: int) -> None:
        self._forks[key] = self._forks.pop(key, 0) + 1
        if len(self._forks) > MAX_FORKS:
            self._forks.popitem(last=False)

    def _age(self, written: int, cache_tokens: int) -> None:
        """The past fades as the fleet's caches turn over, however long that takes."""
        self._written += written
        if self._written >= cache_tokens * len(self._models) / 8:
            self._written = 0
            self._forks = OrderedDict((key, forks * 7 / 8) for key, forks in self._forks.items())
            for model in self._models.values():
                model.written *= 7 / 8


def _split(prompt: Prompt, held: int, known: int) -> tuple[int, int]:
    """The tokens that the fleet has computed and a device lacks, and those that are new to all."""
    return prompt.lengths[known] - prompt.lengths[held], prompt.tokens - prompt.lengths[known]
