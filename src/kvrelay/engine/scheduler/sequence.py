"""The progress of one request."""

import secrets
from array import array
from collections.abc import Iterable
from dataclasses import replace

from kvrelay.core.request import CachedTokens, CacheMiss, FinishReason, Image, Logprobs, MissReason, Phase, Token
from kvrelay.core.step import BASE_MODEL, Chunk, Draw, Ints
from kvrelay.engine.cache.table import Content, PageTable
from kvrelay.engine.scheduler.token_rules import TokenRules

_UNKNOWN_TOKEN = array("i", [0])
_NO_DRAFTS = array("i")


class Sequence:
    """There are no phases: a step spends its budget on the gap between tokens known and tokens scheduled.

    Scheduled tokens are in a step that was launched. Settled ones are in a step that has ended.
    """

    def __init__(
        self, content: Content, max_tokens: int, stop_tokens: frozenset[int], adapter: int = BASE_MODEL, drafts: int = 0
    ) -> None:
        self.content = content
        self.id = content.request.id
        self.params = content.request.params
        self.max_length = content.prompt_length + max_tokens
        self.max_drafts = drafts
        self._stop_tokens, self._adapter = stop_tokens, adapter
        self._seed = secrets.randbits(64) if self.params.seed is None else self.params.seed
        self._history = content.tokens if self.params.has_penalties or self.params.grammar else None
        self._banned = stop_tokens if self.params.min_tokens else frozenset()
        self._rules = TokenRules.of(content.request, content.tokens)
        self.whole_images = tuple(image for image in content.request.images if image.attends_both_ways)
        """Inside which no chunk may end."""
        self._grids = tuple(image for image in content.request.images if image.columns)

        self.table: PageTable | None = None
        self.num_scheduled = 0
        self.num_settled = 0
        self.pending_draw: int | None = None
        """The request's first draw in the step in flight. Until it settles, all its drafts count as accepted."""
        self.drafts = array("i")
        """Guesses at what follows the known tokens, for the next step to check. Zeros while they are being made."""
        self.has_begun = False
        """Whether anything was scheduled since the table was attached."""
        self.is_loading = False
        self.load_start = 0
        """The tokens before this are the model's to compute, not a load's to bring."""
        self.may_load = True
        self.ticket = content.request.ticket
        """Until the hand-off is over."""
        self.attempt = 0
        self.has_finished = False

        self.cached = CachedTokens()
        self._cached_is_final = False
        self._miss: CacheMiss | None = None
        self.scores: list[Logprobs] = []
        self.arrived_at = 0.0
        self.queued_seconds: float | None = None
        self.lookup: Phase | None = None
        self.load: Phase | None = None

    @property
    def num_generated(self) -> int:
        return len(self.content.tokens) - self.content.prompt_length

    @property
    def num_runnable(self) -> int:
        """Tokens that the next step could compute."""
        if self.is_loading:
            return max(0, self.load_start - self.num_scheduled)
        if self.pending_draw is None:
            return len(self.content.tokens) + len(self.drafts) - self.num_scheduled
        end = self.num_scheduled + 1 + self.max_drafts
        must_see_it = self._rules and self._rules.depend_on_next(end - len(self.content.tokens))
        return 0 if end >= self.max_length or must_see_it else 1 + self.max_drafts

    @property
    def least_runnable(self) -> int:
        """The fewest tokens that its next chunk can have."""
        image = self._whole_image_around(self.num_scheduled + 1)
        return image.end - self.num_scheduled if image else 1

    def without_part_of_an_image(self, num_tokens: int) -> int:
        """The most of its next `num_tokens` that can be a chunk."""
        image = self._whole_image_around(self.num_scheduled + num_tokens)
        return max(0, image.start - self.num_scheduled) if image else num_tokens

    def _whole_image_around(self, position: int) -> Image | None:
        return next((image for image in self.whole_images if image.start < position < image.end), None)

    def resume(self, table: PageTable | None, num_tokens: int) -> None:
        """Start over from a prefix. Chunks in flight on the table before are void."""
        self.table, self.num_scheduled, self.num_settled = table, num_tokens, num_tokens
        self.pending_draw, self.has_begun, self.is_loading = None, False, False
        del self.drafts[:]

    def count_cached(self, cached: CachedTokens, *, is_final: bool = False) -> None:
        """Has no effect once something is computed: finding one's own work after preemption is not a hit."""
        if not self._cached_is_final:
            self.cached, self._cached_is_final = cached, is_final

    def note_miss(self, reason: MissReason, at_token: int) -> None:
        """The first cause stands, unless the hit then falls short of its snapshot too. None counts after preemption."""
        if not self._cached_is_final and (self._miss is None or self._miss.reason == "no_snapshot"):
            self._miss = CacheMiss(reason, at_token)

    def phase(self, began_at: float, ended_at: float) -> Phase:
        return Phase(began_at - self.arrived_at, ended_at - self.arrived_at)

    def schedule(self, num_tokens: int, draw_index: int) -> Chunk:
        assert self.table is not None
        known, start, fed_by = self.content.tokens, self.num_scheduled, self.pending_draw
        end = self.num_scheduled = start + num_tokens
        pages = tuple([pages[:] for pages in self.table.pages])
        if fed_by is not None:
            draws = tuple([self._draw(position, _NO_DRAFTS) for position in range(start + 1, end + 1)])
            chunk = Chunk(self.id, start, _UNKNOWN_TOKEN * num_tokens, pages, draws, fed_by, None, self._adapter)
        elif end < len(known):
            chunk = Chunk(self.id, start, known[start:end], pages, next_token=known[end], adapter=self._adapter)
        else:
            drafts = self.drafts[: end - len(known)]
            draws = tuple([self._draw(len(known) + i, drafts[:i]) for i in range(len(drafts) + 1)])
            chunk = Chunk(self.id, start, known[start:end] + drafts, pages, draws, adapter=self._adapter)
        if self.table.states:
            chunk = chunk._replace(state=self.table.state_pages(start))
        if self._grids:
            chunk = chunk._replace(
                positions_saved=sum(each.positions_saved for each in self._grids if each.end <= start)
            )
        self.pending_draw = draw_index if chunk.draws else None
        if self.max_drafts and chunk.draws:
            self.drafts = _UNKNOWN_TOKEN * self.max_drafts
        return self._with_prompt_details(chunk) if start < self.content.prompt_length else chunk

    def append(self, token: int, logprobs: Logprobs | None) -> Token:
        self.content.tokens.append(token)
        if self._rules:
            self._rules.advance()
        reason = self._finish_reason(token)
        self.has_finished = reason is not None
        output = Token(self.id, token, None, reason, logprobs)
        if self.num_generated > 1:
            return output
        scores = None if self.params.prompt_logprobs is None else tuple(self.scores)
        output = replace(output, prompt_logprobs=scores, queued_seconds=self.queued_seconds)
        return replace(output, cached=self.cached, miss=self._miss, lookup=self.lookup, load=self.load)

    def settle(self, chunk: Chunk, drafts: Iterable[int]) -> None:
        """Once the chunk's accepted tokens are appended. The slots of rejected drafts will be written again."""
        self.num_settled = min(chunk.end, len(self.content.tokens) - 1)
        self._cached_is_final |= not self.is_loading
        self.num_scheduled -= chunk.end - self.num_settled
        if self.num_scheduled == self.num_settled:
            self.pending_draw = None
            if self.max_drafts:
                self.drafts = array("i", drafts)[: max(0, self.max_length - len(self.content.tokens) - 1)]

    def _with_prompt_details(self, chunk: Chunk) -> Chunk:
        content = self.content
        images = tuple(image for image in content.request.images if image.start < chunk.end and chunk.start < image.end)
        behind = content.tokens[images[0].start : chunk.start].count(content.traits.image_token) if images else 0
        scores = None if self.num_generated else self.params.prompt_logprobs
        return chunk._replace(images=images, placeholders_behind=behind, scores=scores)

    def _draw(self, position: int, drafts: Ints) -> Draw:
        draw = Draw(self.params, self._seed, position - self.content.prompt_length, self._banned, self._history)
        return self._rules.apply(draw, drafts) if self._rules else draw

    def _finish_reason(self, token: int) -> FinishReason | None:
        if token in self._stop_tokens:
            return "stop"
        return "length" if len(self.content.tokens) >= self.max_length else None
