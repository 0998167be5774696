"""Which tokens a request's grammar allows next."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from kvrelay.core.step import Chunk, Draw
from kvrelay.executor.grammar_compiler import Compiler

Mask = NDArray[np.bool_]


@dataclass(slots=True)
class _Progress:
    matcher: LLMatcher
    num_tokens: int = 0


class _DeadEnd(NamedTuple):
    """Drafts behind which the grammar fails. That counts only if the model draws them too."""

    request_id: int
    first_draw: int
    drafts: list[int]
    reason: str


class Grammars:
    """A draw carries the whole reply, so a matcher is only a shortcut, and one that was dropped is made again."""

    def __init__(self, compiler: Compiler, max_matchers: int) -> None:
        self._compiler, self._vocab_size, self._eos_tokens = compiler, compiler.vocab_size, compiler.eos_tokens
        self._max_matchers = max_matchers
        self._progress: OrderedDict[int, _Progress] = OrderedDict()
        self._dead_ends: list[_DeadEnd] = []

    def masks(self, chunks: Sequence[Chunk], failures: dict[int, str]) -> dict[int, Mask]:
        """By the place of each draw in the step. A request whose grammar fails is added to `failures`."""
        masks: dict[int, Mask] = {}
        first = 0
        for chunk in chunks:
            if chunk.draws and chunk.draws[0].params.grammar:
                try:
                    masks.update(enumerate(self._masks_of(chunk, first), first))
                except (OSError, ValueError) as error:
                    failures[chunk.request_id] = _complaint(str(error))
            first += len(chunk.draws)
        return masks

    def check_drafts(self, drawn: list[int], failures: dict[int, str]) -> None:
        """Call it with the tokens of each step that has drafts."""
        dead_ends, self._dead_ends = self._dead_ends, []
        for request_id, first, drafts, reason in dead_ends:
            if drawn[first : first + len(drafts)] == drafts:
                failures[request_id] = _complaint(reason)

    def _masks_of(self, chunk: Chunk, first_draw: int) -> list[Mask]:
        matcher = self._matcher(chunk.request_id, chunk.draws[0])
        masks = [self._mask(matcher, chunk.draws[0])]
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        ahead = matcher.deep_copy() if chunk.num_drafts else matcher
        drafts = chunk.tokens[len(chunk.tokens) - chunk.num_drafts :].tolist()
        for count, (draft, draw) in enumerate(zip(drafts, chunk.draws[1:], strict=True), 1):
            if draft in self._eos_tokens or draft in draw.params.stop_token_ids or not masks[-1][draft]:
                break  # the reply cannot go on this way, so the draws behind it will not count
            ahead.consume_token(draft)
            masks.append(self._mask(ahead, draw))
            if ahead.is_error():
                self._dead_ends.append(_DeadEnd(chunk.request_id, first_draw, drafts[:count], ahead.get_error()))
                break
        return masks

    def _matcher(self, request_id: int, draw: Draw) -> LLMatcher:
        assert draw.history is not None and draw.params.grammar
        progress = self._progress.pop(request_id, None)
        progress = progress or _Progress(self._compiler.matcher(draw.params.grammar))
        self._progress[request_id] = progress
        if len(self._progress) > self._max_matchers:
            self._progress.popitem(last=False)
        if unread := draw.generated - progress.num_tokens:
            progress.matcher.consume_tokens(draw.history[-unread:].tolist())
            progress.num_tokens = draw.generated
        return progress.matcher

    def _mask(self, matcher: LLMatcher, draw: Draw) -> Mask:
        """`min_tokens` holds only as long as the grammar leaves another way."""
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=self._vocab_size, bitorder="little").astype(np.bool_)
        unbanned = allowed.copy()
        unbanned[list(draw.banned)] = False
        return unbanned if unbanned.any() else allowed


def _complaint(error: str) -> str:
    reason = error.partition("\n")[0][:300]  # the rest quotes the reply
    return f"the grammar cannot be followed: {reason}"
