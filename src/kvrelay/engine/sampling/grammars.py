"""Compiles requests' grammars beside the steps."""

from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from llguidance import LLMatcher, LLTokenizer

from kvrelay.engine.sampling.vocabulary import read_vocabulary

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
            _ = self.tokenizer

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
        matcher = LLMatcher(self.tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()  # most of the work is left to the first mask, and copies share its result
        return matcher

    @cached_property
    def tokenizer(self) -> LLTokenizer:
        return read_vocabulary(self._folder, self.vocab_size, self.eos_tokens)
