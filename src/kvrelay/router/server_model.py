"""What the cache-aware policy believes about one server. Work is counted in tokens of prefill."""

from kvrelay.router.placement import Server
from kvrelay.router.prefix_index import PrefixIndex

FIRST_POOL_COST = 0.25
MIN_POOL_COST = 0.05
LEARNING_RATE = 0.1


class ServerModel:
    def __init__(self, server: Server) -> None:
        self.restarts = server.restarts
        self.device = PrefixIndex()
        self.written = 0.0
        """Tokens that have entered its cache of late."""
        self._server = server
        self._pool_cost: float | None = None
        self._streamed = self._unstreamed = 0
        self._unstreamed_ends_at = 0.0

    @property
    def pool_cost(self) -> float:
        """The work of a token that the fleet has computed and this device lacks. 1 is computing it again."""
        if self._server.pool in ("none", "degraded"):
            return 1
        return self._pool_cost or (FIRST_POOL_COST if self._server.pool else 1)

    def note_pool_cost(self, seen: float) -> None:
        self._pool_cost = self.pool_cost + LEARNING_RATE * (min(max(seen, MIN_POOL_COST), 1) - self.pool_cost)

    def queue(self, now: float, tokens_per_s: float) -> float:
        """The work ahead of a new request. A reply that is not streamed shows no first token, so the clock ends it."""
        if self._unstreamed and tokens_per_s:
            return self._streamed + min(self._unstreamed, max(0, self._unstreamed_ends_at - now) * tokens_per_s)
        return self._streamed + self._unstreamed

    def enqueue(self, work: int, is_streamed: bool, now: float, tokens_per_s: float) -> None:
        if is_streamed:
            self._streamed += work
            return
        if tokens_per_s:
            self._unstreamed_ends_at = now + (self.queue(now, tokens_per_s) + work) / tokens_per_s
        self._unstreamed += work

    def dequeue(self, work: int, is_streamed: bool) -> None:
        if is_streamed:
            self._streamed -= work
        else:
            self._unstreamed -= work
