"""Follows each reply through its grammar, and fills a step's masks on several threads."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import consume_token_par, fill_next_token_bitmask_par
from torch import Tensor

from kvrelay.core.step import Chunk, Ints
from kvrelay.engine.sampling.grammars import Compiler
from kvrelay.engine.sampling.masks import Limits, Mask, allows, num_words

_MAX_LANES = 16
_REPLIES_PER_LANE = 4


class DeadEnd(NamedTuple):
    """Drafts behind which the grammar fails. That counts only if the model draws them too."""

    request_id: int
    first_draw: int
    drafts: list[int]
    reason: str

    def is_met(self, drawn: list[int]) -> bool:
        return drawn[self.first_draw : self.first_draw + len(self.drafts)] == self.drafts


@dataclass(frozen=True, slots=True)
class GrammarMasks:
    bits: Tensor
    """int32 [masks, words], on the host."""
    rows: dict[int, int] = field(default_factory=dict)
    """By the place of each draw in the step. A draw that cannot count has none."""
    dead_ends: list[DeadEnd] = field(default_factory=list)


@dataclass(slots=True)
class _Progress:
    matcher: LLMatcher
    lane: int
    """See `Compiler.matcher`."""
    end: int
    """Of the request's tokens that it has read."""
    unsettled: list[int] = field(default_factory=list)
    """The last of those, which came from a step that may then have been thrown away."""

    def holds_for(self, history: Ints) -> bool:
        return (
            self.end <= len(history) and history[self.end - len(self.unsettled) : self.end].tolist() == self.unsettled
        )


class _Reply(NamedTuple):
    chunk: Chunk
    first_draw: int
    matcher: LLMatcher


class Matchers:
    """A draw carries the whole reply, so a matcher is only a shortcut, and one that was dropped is made again."""

    def __init__(self, compiler: Compiler, max_matchers: int, *, pins_memory: bool) -> None:
        self._compiler, self._max_matchers, self._pins_memory = compiler, max_matchers, pins_memory
        self._progress: OrderedDict[int, _Progress] = OrderedDict()
        self._num_made = 0

    def masks(
        self, chunks: Sequence[Chunk], wait_for_tokens: Callable[[], list[int]], failures: dict[int, str]
    ) -> GrammarMasks | None:
        """Every chunk has draws. It waits for the tokens of the step before only if a grammar needs one of them."""
        replies = self._replies(chunks, failures)
        if not replies:
            return None
        shape = sum(len(reply.chunk.draws) for reply in replies), num_words(self._compiler.tokenizer.vocab_size)
        masks = GrammarMasks(torch.empty(shape, dtype=torch.int32, pin_memory=self._pins_memory))
        self._catch_up(replies, wait_for_tokens() if any(each.chunk.fed_by is not None for each in replies) else [])
        num_drafts = 0
        while replies:
            sound = self._fill(masks, replies, num_drafts, failures)
            replies = self._past_draft(masks, sound, num_drafts) if len(masks.rows) < len(masks.bits) else []
            num_drafts += 1
        return masks

    def _replies(self, chunks: Sequence[Chunk], failures: dict[int, str]) -> list[_Reply]:
        """Lane by lane, since a thread takes a run of them."""
        lanes: list[list[_Reply]] = [[] for _ in range(_MAX_LANES)]
        users: Counter[str] = Counter()
        first_draw = 0
        for chunk in chunks:
            if grammar := chunk.draws[0].params.grammar:
                try:
                    progress = self._progress_of(chunk, users[grammar])
                    lanes[progress.lane].append(_Reply(chunk, first_draw, progress.matcher))
                    users[grammar] += 1
                except (OSError, ValueError) as error:
                    failures[chunk.request_id] = _complaint(str(error))
            first_draw += len(chunk.draws)
        return [reply for lane in lanes for reply in lane]

    def _progress_of(self, chunk: Chunk, num_others: int) -> _Progress:
        """`num_others` in the step have the same grammar."""
        history, grammar = chunk.draws[0].history, chunk.draws[0].params.grammar
        assert history is not None and grammar
        progress = self._progress.pop(chunk.request_id, None)
        if not progress or not progress.holds_for(history):
            self._num_made += 1
            lane = self._num_made % min(_MAX_LANES, 1 + num_others // _REPLIES_PER_LANE)
            progress = _Progress(self._compiler.matcher(grammar, lane), lane, chunk.prompt_length)
        self._progress[chunk.request_id] = progress
        if len(self._progress) > self._max_matchers:
            self._progress.popitem(last=False)
        return progress

    def _catch_up(self, replies: list[_Reply], drawn: list[int]) -> None:
        last_tokens = []
        for chunk, _, matcher in replies:
            progress, history = self._progress[chunk.request_id], chunk.draws[0].history
            assert history is not None
            progress.unsettled = list(chunk.draws[0].unsettled) if chunk.fed_by is None else [drawn[chunk.fed_by]]
            unread = history[progress.end :].tolist() + progress.unsettled
            progress.end += len(unread)
            if len(unread) > 1:
                matcher.consume_tokens(unread[:-1])
            if unread:
                last_tokens.append((matcher, unread[-1]))
        if last_tokens:
            consume_token_par(self._threads, last_tokens)

    def _fill(
        self, masks: GrammarMasks, replies: list[_Reply], num_drafts: int, failures: dict[int, str]
    ) -> list[_Reply]:
        """Makes each reply's mask for the draw behind so many drafts. Gives those whose grammar has not failed."""
        bits, first_row, sound = masks.bits.numpy(), len(masks.rows), []
        fill_next_token_bitmask_par(
            self._threads, [(each.matcher, row) for row, each in enumerate(replies, first_row)], bits
        )
        is_too_wide = self._compiler.tokenizer.vocab_size > self._compiler.vocab_size
        for row, reply in enumerate(replies, first_row):
            chunk, first_draw, matcher = reply
            masks.rows[first_draw + num_drafts] = row
            fault = matcher.get_error() if matcher.is_error() else None
            if not fault and ((limits := Limits.of(chunk.draws[num_drafts])) or is_too_wide):
                fault = self._narrow(bits[row], limits or Limits())
            if not fault:
                sound.append(reply)
            elif num_drafts:
                drafts = chunk.drafts[:num_drafts].tolist()
                masks.dead_ends.append(DeadEnd(chunk.request_id, first_draw, drafts, _complaint(fault)))
            else:
                failures[chunk.request_id] = _complaint(fault)
        return sound

    def _narrow(self, mask: Mask, limits: Limits) -> str | None:
        """Gives the fault, if no token is left."""
        size = self._compiler.vocab_size
        own = mask[: num_words(size)]
        own[:] = limits.narrow(own, size)
        return None if own.any() else "it needs a token that allowed_token_ids or bad_words rules out"

    def _past_draft(self, masks: GrammarMasks, replies: list[_Reply], index: int) -> list[_Reply]:
        """Those that can go on behind that draft, each with a copy of its matcher that has read it."""
        going_on = []
        for chunk, first_draw, matcher in replies:
            if index + 1 < len(chunk.draws):
                draft = chunk.drafts[index]
                stops = draft in self._compiler.eos_tokens or draft in chunk.draws[0].params.stop_token_ids
                if not stops and allows(masks.bits.numpy()[masks.rows[first_draw + index]], draft):
                    going_on.append(_Reply(chunk, first_draw, matcher if index else matcher.deep_copy()))
        if going_on:
            consume_token_par(self._threads, [(each.matcher, each.chunk.drafts[index]) for each in going_on])
        return going_on

    @cached_property
    def _threads(self) -> LLExecutor:
        return LLExecutor()


def _complaint(error: str) -> str:
    reason = error.partition("\n")[0][:300]  # the rest quotes the reply
    return f"the grammar cannot be followed: {reason}"
