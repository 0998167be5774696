"""The progress of one request."""

import secrets
from array import array

from kvrelay.cache.table import Content, PageTable
from kvrelay.core.request import CachedTokens, FinishReason, Logprobs, Token
from kvrelay.core.step import Chunk, Draw

_UNKNOWN_TOKEN = array("i", [0])


class Sequence:
    """There are no phases: a step spends its budget on the gap between tokens known and tokens scheduled.

    Scheduled tokens are in a step that was launched. Settled ones are in a step that has ended.
    """

    def __init__(self, content: Content, max_tokens: int, stop_tokens: frozenset[int]) -> None:
        self.content = content
        self.id = content.request.id
        self.params = content.request.params
        self.max_length = content.prompt_length + max_tokens
        self._stop_tokens = stop_tokens
        self._seed = secrets.randbits(64) if self.params.seed is None else self.params.seed
        self._reads_history = self.params.reads_history

        self.table: PageTable | None = None
        self.num_scheduled = 0
        self.num_settled = 0
        self.pending_draw: int | None = None
        """The draw of the step in flight that gives this request's next token."""
        self.has_begun = False
        """Whether anything was scheduled since the table was attached."""
        self.is_loading = False
        self.load_start = 0
        """While loading: the tokens before this are the model's to compute, not the load's to bring."""
        self.may_load = True
        self.attempt = 0
        self.cached = CachedTokens()
        self._cached_is_final = False

    @property
    def num_generated(self) -> int:
        return len(self.content.tokens) - self.content.prompt_length

    @property
    def num_runnable(self) -> int:
        """Tokens that the next step could compute."""
        if self.is_loading:
            return max(0, self.load_start - self.num_scheduled)
        if self.pending_draw is None:
            return len(self.content.tokens) - self.num_scheduled
        pending_is_last = len(self.content.tokens) + 1 >= self.max_length
        return 0 if pending_is_last or self._reads_history else 1

    def resume(self, table: PageTable | None, num_tokens: int) -> None:
        """Start over from a prefix. Chunks in flight on the table before are void."""
        self.table, self.num_scheduled, self.num_settled = table, num_tokens, num_tokens
        self.pending_draw, self.has_begun, self.is_loading = None, False, False

    def count_cached(self, cached: CachedTokens, *, is_final: bool = False) -> None:
        """Has no effect once something is computed: finding one's own work after preemption is not a hit."""
        if not self._cached_is_final:
            self.cached, self._cached_is_final = cached, is_final

    def schedule(self, num_tokens: int, draw_index: int) -> Chunk:
        assert self.table is not None
        known, start, fed_by = self.content.tokens, self.num_scheduled, self.pending_draw
        self.num_scheduled += num_tokens
        tokens = known[start : self.num_scheduled] if fed_by is None else _UNKNOWN_TOKEN
        draw = self._draw() if self.num_scheduled >= len(known) else None
        self.pending_draw = draw_index if draw else None
        return Chunk(self.id, start, tokens, tuple([pages[:] for pages in self.table.pages]), draw, fed_by)

    def settle(self, chunk: Chunk) -> None:
        self.num_settled = chunk.end
        self._cached_is_final |= not self.is_loading
        if self.num_scheduled == chunk.end:
            self.pending_draw = None

    def append(self, token: int, logprobs: Logprobs | None) -> Token:
        self.content.tokens.append(token)
        cached = self.cached if self.num_generated == 1 else None
        return Token(self.id, token, cached, self._finish_reason(token), logprobs)

    def _draw(self) -> Draw:
        generated = self.num_scheduled - self.content.prompt_length
        banned = self._stop_tokens if generated < self.params.min_tokens else frozenset()
        return Draw(self.params, self._seed, generated, banned, self.content.tokens[:] if self._reads_history else None)

    def _finish_reason(self, token: int) -> FinishReason | None:
        if token in self._stop_tokens:
            return "stop"
        return "length" if len(self.content.tokens) >= self.max_length else None
