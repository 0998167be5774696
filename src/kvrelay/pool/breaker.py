"""Circuit breakers, so that only the first request to meet a fault waits for it."""

import logging
from typing import NamedTuple

from kvrelay.core.eviction import Clock
from kvrelay.pool.counters import Counters

log = logging.getLogger(__name__)

_FIRST_REST_SECONDS = 2.0
_LONGEST_REST_SECONDS = 30.0
_MAX_PEERS = 1024


class _Rest(NamedTuple):
    until: float
    seconds: float


class Breakers:
    """The index (Mooncake's master) is out until a probe passes. A peer rests, and is then tried again."""

    def __init__(self, counters: Counters, clock: Clock) -> None:
        self._counters, self._clock = counters, clock
        self._rests: dict[str, _Rest] = {}
        self.index_is_up = True
        self.takes_saves = True
        """False until a probe passes, while loads go on."""

    @property
    def all_closed(self) -> bool:
        return self.index_is_up and self.takes_saves and all(map(self.allows, list(self._rests)))

    def index_failed(self, reason: str) -> None:
        if self.index_is_up and self.takes_saves:
            log.warning("the pool is out of use, and prompts will be computed: %s", reason)
            self._counters.add("breaker_trips")
        self.index_is_up = False

    def index_answered(self) -> None:
        if not self.index_is_up:
            log.warning("the pool answers again")
        self.index_is_up = True

    def saves_failed(self, reason: str) -> None:
        if self.index_is_up and self.takes_saves:
            log.warning("the pool takes no pages, so none are saved: %s", reason)
            self._counters.add("breaker_trips")
        self.takes_saves = False

    def saves_passed(self) -> None:
        log.warning("the pool takes pages again")
        self.takes_saves = True

    def allows(self, peer: str) -> bool:
        rest = self._rests.get(peer)
        return rest is None or self._clock() >= rest.until

    def is_on_trial(self, peer: str) -> bool:
        """Its rest is over, but it has not answered since it failed."""
        return peer in self._rests and self.allows(peer)

    def peer_failed(self, peer: str) -> None:
        if not self.allows(peer):
            return
        last = self._rests.pop(peer, None)
        seconds = min(2 * last.seconds, _LONGEST_REST_SECONDS) if last else _FIRST_REST_SECONDS
        self._rests[peer] = _Rest(self._clock() + seconds, seconds)
        if len(self._rests) > _MAX_PEERS:
            del self._rests[next(iter(self._rests))]
        log.warning("reading from %r failed; its pages are computed for the next %.0f s", peer or "the pool", seconds)
        self._counters.add("breaker_trips")

    def peer_answered(self, peer: str) -> None:
        self._rests.pop(peer, None)
