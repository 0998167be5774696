"""Compiles a request's grammar, and says which tokens it allows next."""

from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from kvrelay.core.step import Chunk, Draw
from kvrelay.engine.sampling.masks import Mask, narrowed

_MAX_GRAMMARS = 32
_MAX_COMPILING = 16


class Compiler:
    """Keeps the latest grammars, and compiles new ones beside the steps. Call it from the engine's thread only."""

    def __init__(self, folder: Path, vocab_size: int, eos_tokens: frozenset[int]) -> None:
        self._folder, self.vocab_size, self.eos_tokens = folder, vocab_size, eos_tokens
        self._compiled: OrderedDict[str, Future[LLMatcher]] = OrderedDict()
        self._thread = ThreadPoolExecutor(1, "kvrelay-grammar")

    def warm_up(self) -> None:
        """Reading the vocabulary holds the GIL for up to seconds, so no thread could do it unnoticed later."""
        with suppress(Exception):  # only a request with a grammar has to hear of it; llguidance raises anything
            _ = self._tokenizer

    def prepare(self, grammar: str) -> bool:
        """Whether `matcher` would return at once. If not, ask again."""
        if grammar not in self._compiled:
            if sum(not each.done() for each in self._compiled.values()) >= _MAX_COMPILING:
                return False
            self._keep(grammar, self._thread.submit(self._compile, grammar))
        self._compiled.move_to_end(grammar)
        return self._compiled[grammar].done()

    def matcher(self, grammar: str) -> LLMatcher:
        """A new one. A grammar that was never prepared, or long ago, is compiled on the spot."""
        if grammar not in self._compiled:
            done: Future[LLMatcher] = Future()
            done.set_result(self._compile(grammar))
            self._keep(grammar, done)
        return self._compiled[grammar].result().deep_copy()

    def _keep(self, grammar: str, compiled: Future[LLMatcher]) -> None:
        if len(self._compiled) >= _MAX_GRAMMARS:
            del self._compiled[next(oldest for oldest, each in self._compiled.items() if each.done())]
        self._compiled[grammar] = compiled

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()  # most of the work is left to the first mask, and copies share its result
        return matcher

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        if not (self._folder / "tokenizer.json").is_file() or not self.eos_tokens:
            raise ValueError("the model needs a tokenizer.json and an end-of-text token")
        from transformers import PreTrainedTokenizerFast

        # Not the file itself, since tokenizer_config.json may add tokens.
        backend = PreTrainedTokenizerFast.from_pretrained(self._folder).backend_tokenizer
        backend.no_padding()
        backend.no_truncation()
        size = max(self.vocab_size, backend.get_vocab_size())
        return LLTokenizer(backend.to_str(), n_vocab=size, eos_token=sorted(self.eos_tokens))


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
        if fault := _fault(matcher, masks[-1]):
            raise ValueError(fault)
        ahead = matcher.deep_copy() if chunk.num_drafts else matcher
        drafts = chunk.tokens[len(chunk.tokens) - chunk.num_drafts :].tolist()
        for count, (draft, draw) in enumerate(zip(drafts, chunk.draws[1:], strict=True), 1):
            if draft in self._eos_tokens or draft in draw.params.stop_token_ids or not masks[-1][draft]:
                break  # the reply cannot go on this way, so the draws behind it will not count
            ahead.consume_token(draft)
            masks.append(self._mask(ahead, draw))
            if fault := _fault(ahead, masks[-1]):
                self._dead_ends.append(_DeadEnd(chunk.request_id, first_draw, drafts[:count], fault))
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
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        return narrowed(np.unpackbits(bits, count=self._vocab_size, bitorder="little").astype(np.bool_), draw)


def _fault(matcher: LLMatcher, mask: Mask) -> str | None:
    if matcher.is_error():
        return matcher.get_error()
    return None if mask.any() else "it needs a token that allowed_token_ids or bad_words rules out"


def _complaint(error: str) -> str:
    reason = error.partition("\n")[0][:300]  # the rest quotes the reply
    return f"the grammar cannot be followed: {reason}"
