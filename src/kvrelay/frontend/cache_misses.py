"""Says why a request's hit fell short, from what the engine saw of its load and from the requests before it."""

from array import array
from collections.abc import Callable
from functools import partial

from kvrelay.config.settings import Settings
from kvrelay.core.request import CacheMiss, MissReason, Request, Token
from kvrelay.frontend.client import EngineClient
from kvrelay.frontend.history import History, Precedents, Turn

Explain = Callable[[Token], CacheMiss | None]
"""Takes a request's first token."""


class TurnInProgress:
    """Follows one request's reply, and enters it in the history when it ends."""

    def __init__(self, turn: Turn, history: History, explain: Explain, *, explains: bool) -> None:
        self._turn, self._history = turn, history
        self._explain: Explain | None = explain
        self._reply = array("I")
        self.explains = explains
        """Whether the reply tells of the miss. The metrics count it in any case."""
        self.miss: CacheMiss | None = None

    def add(self, token: Token) -> None:
        if self._explain:
            self.miss, self._explain = self._explain(token), None
        self._reply.append(token.token)
        if token.finish_reason:
            self.end()

    def end(self) -> None:
        """With no token the prompt may not have been computed. The last token is never fed back, so it has no KV."""
        if self._reply:
            self._history.add(self._turn.followed_by(self._reply[:-1]))
            del self._reply[:]


class CacheMisses:
    """Every request is remembered, and explained by those before it."""

    def __init__(
        self, settings: Settings, engine: EngineClient, tokens_per_block: int, history: History, is_hybrid: bool = False
    ) -> None:
        self._engine, self._size, self._history = engine, tokens_per_block, history
        self._reuses = settings.kv_cache_config.enable_block_reuse
        self._looks_ahead = settings.speculative_config is not None
        self._slack = tokens_per_block if is_hybrid else 0
        """A snapshot may lie so far before the end of a turn's KV."""

    def begin(self, request: Request, *, explains: bool) -> TurnInProgress:
        """Precedents are found now, since a request that ends later was not there to be hit."""
        turn = Turn.of(request)
        explain = partial(self._explain, request, self._history.precedents(turn), self._failed_lookups())
        return TurnInProgress(turn, self._history, explain, explains=explains)

    def _explain(self, request: Request, precedents: Precedents, failures: float, first: Token) -> CacheMiss | None:
        if request.params.prompt_logprobs is not None:
            return CacheMiss("prompt_scored", 0)
        cached = first.cached.total if first.cached else 0
        if cached >= self._longest_hit(request):
            return _departure(request, precedents, cached)
        if first.miss:
            return first.miss
        # To the server that takes a hand-off, the pages that it is sent are no hit.
        if request.ticket is None and cached < self._hit_if_nothing_were_lost(request, precedents):
            return CacheMiss(self._why_gone(failures), cached)
        if not any(each and each.shared_tokens >= cached for each in precedents):
            return CacheMiss("new_prompt", cached)
        return _departure(request, precedents, cached)

    def _longest_hit(self, request: Request) -> int:
        return (len(request.prompt) - 1) // self._size * self._size

    def _hit_if_nothing_were_lost(self, request: Request, precedents: Precedents) -> int:
        shared = precedents.nearest.shared_tokens - self._looks_ahead if precedents.nearest else 0
        return min(shared // self._size * self._size, self._longest_hit(request)) - self._slack

    def _why_gone(self, failures_before: float) -> MissReason:
        if self._engine.stats.pool == "degraded" or self._failed_lookups() > failures_before:
            return "pool_unavailable"
        return "evicted" if self._reuses else "reuse_disabled"

    def _failed_lookups(self) -> float:
        return self._engine.stats.values.get("pool_lookup_failures_total", 0)


def _departure(request: Request, precedents: Precedents, cached: int) -> CacheMiss | None:
    """A hit that reaches beyond a precedent came from elsewhere, so that precedent explains nothing."""
    earlier = next((each for each in precedents if each and each.shared_tokens >= cached), None)
    if earlier is None or earlier.shared_tokens in (earlier.earlier_tokens, len(request.prompt)):
        return None
    if not earlier.has_same_root:
        return CacheMiss("adapter_changed", 0)
    is_image = any(image.start == earlier.shared_tokens for image in request.images)
    return CacheMiss("image_changed" if is_image else "diverged", earlier.shared_tokens)
