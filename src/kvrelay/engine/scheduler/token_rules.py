"""The tokens that a reply's own past rules out or calls for: `bad_words` and `thinking_token_budget`."""

from collections import defaultdict
from typing import Self

from kvrelay.core.request import Request
from kvrelay.core.step import Draw, Ints


class TokenRules:
    def __init__(self, request: Request, tokens: Ints) -> None:
        """`tokens` are the request's, and grow as it generates. Call `advance` after each new one."""
        self._tokens, self._prompt_length = tokens, len(request.prompt)
        self._endings: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)
        for sequence in request.bad_sequences:
            self._endings[sequence[:-1]].add(sequence[-1])
        self._lengths = set(map(len, self._endings))
        self._budget = request.thought_budget
        self._thought_start = self._budget.begun_at if self._budget else None

    @classmethod
    def of(cls, request: Request, tokens: Ints) -> Self | None:
        return cls(request, tokens) if request.bad_sequences or request.thought_budget else None

    def depend_on_next(self, count: int) -> bool:
        """If not, the draws behind up to `count` more tokens can be planned while those are still unknown."""
        if any(self._lengths):
            return True
        spent_by_then = count - 1 if self._thought_start is None else len(self._tokens) + count - self._thought_start
        return self._budget is not None and spent_by_then >= self._budget.max_tokens

    def advance(self) -> None:
        self._thought_start = self._start_after(self._thought_start, self._tokens[:0])

    def apply(self, draw: Draw, drafts: Ints) -> Draw:
        """`draw` is for the token behind the known ones and `drafts`."""
        return draw._replace(forbidden=self._forbidden(drafts), forced=self._forced(drafts))

    def _forbidden(self, drafts: Ints) -> frozenset[int]:
        generated = len(self._tokens) + len(drafts) - self._prompt_length  # a word must lie wholly in the reply
        tails = (self._tail(length, drafts) for length in self._lengths if length <= generated)
        return frozenset(token for tail in tails for token in self._endings.get(tail, ()))

    def _forced(self, drafts: Ints) -> int | None:
        start = self._thought_start
        for count in range(1, len(drafts) + 1):
            start = self._start_after(start, drafts[:count])
        if self._budget is None or start is None:
            return None
        return self._budget.closing if len(self._tokens) + len(drafts) - start >= self._budget.max_tokens else None

    def _start_after(self, start: int | None, drafts: Ints) -> int | None:
        """Where the open thought begins, once the last token is read. `start` is where it did before."""
        if self._budget is None or self._tail(1, drafts) == (self._budget.closing,):
            return None
        if start is None and self._tail(len(self._budget.opening), drafts) == self._budget.opening:
            return len(self._tokens) + len(drafts)
        return start

    def _tail(self, length: int, drafts: Ints) -> tuple[int, ...]:
        return tuple((self._tokens[-length:] + drafts)[-length:]) if length else ()
