"""Compiles requests' grammars beside the steps."""

import time
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from llguidance import LLMatcher, LLTokenizer

from kvrelay.engine.sampling.vocabulary import read_vocabulary

_MAX_GRAMMARS = 32
_MAX_COMPILING = 16
_QUICK_SECONDS = 0.02
"""A grammar that compiles within this is compiled again for each lane, even though a step waits for it."""


class _Compiled(NamedTuple):
    by_lane: dict[int, LLMatcher]
    is_quick: bool


class Compiler:
    """Keeps the latest grammars, and compiles new ones beside the steps. Call it from the engine's thread only."""

    def __init__(self, folder: Path, vocab_size: int, eos_tokens: frozenset[int]) -> None:
        self._folder, self.vocab_size, self.eos_tokens = folder, vocab_size, eos_tokens
        self._compiled: OrderedDict[str, Future[_Compiled]] = OrderedDict()
        self._thread = ThreadPoolExecutor(1, "kvrelay-grammar")

    def warm_up(self) -> None:
        """Reading the vocabulary holds the GIL for up to seconds, so no thread could do it unnoticed later."""
        with suppress(Exception):  # only a request with a grammar has to hear of it; llguidance raises anything
            _ = self.tokenizer

    def prepare(self, grammar: str) -> bool:
        """Whether `matcher` would return at once. If not, ask again."""
        if grammar not in self._compiled:
            if sum(not each.done() for each in self._compiled.values()) >= _MAX_COMPILING:
                return False
            self._keep(grammar, self._thread.submit(self._compile, grammar))
        self._compiled.move_to_end(grammar)
        return self._compiled[grammar].done()

    def matcher(self, grammar: str, lane: int) -> LLMatcher:
        """A new one. A grammar that was never prepared, or long ago, is compiled on the spot.

        In spite of its name, `deep_copy` shares the lexer and its lock. So only matchers of different lanes, which are
        compiled apart, can work at the same time.
        """
        if grammar not in self._compiled:
            done: Future[_Compiled] = Future()
            done.set_result(self._compile(grammar))
            self._keep(grammar, done)
        by_lane, is_quick = self._compiled[grammar].result()
        if is_quick and lane not in by_lane:
            by_lane[lane] = self._compile(grammar).by_lane[0]
        return by_lane.get(lane, by_lane[0]).deep_copy()

    def _keep(self, grammar: str, compiled: Future[_Compiled]) -> None:
        if len(self._compiled) >= _MAX_GRAMMARS:
            del self._compiled[next(oldest for oldest, each in self._compiled.items() if each.done())]
        self._compiled[grammar] = compiled

    def _compile(self, grammar: str) -> _Compiled:
        tokenizer, began = self.tokenizer, time.thread_time()
        matcher = LLMatcher(tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()  # most of the work is left to the first mask, and copies share its result
        return _Compiled({0: matcher}, time.thread_time() - began < _QUICK_SECONDS)

    @cached_property
    def tokenizer(self) -> LLTokenizer:
        return read_vocabulary(self._folder, self.vocab_size, self.eos_tokens)
