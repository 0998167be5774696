"""The requests of a workload, and what came of them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from kvrelay.bench.client import TimedReply
from kvrelay.bench.prompts import Prompts, Tokens


@dataclass(frozen=True, slots=True, eq=False)
class Call:
    pieces: tuple[Tokens, ...]
    """The prompt, in pieces that calls share, so that a long workload fits in memory."""
    max_tokens: int
    server: int = 0
    """Counted around the servers, however many there are."""
    due_s: float | None = None
    """Since the run began. None is as soon as there is room."""
    conversation: int | None = None
    turn: int = 0
    may_end_early: bool = False
    """At the model's end-of-text token, which is otherwise ignored."""

    @property
    def prompt(self) -> Tokens:
        return np.concatenate(self.pieces)

    @property
    def prompt_tokens(self) -> int:
        return sum(map(len, self.pieces))


@dataclass(frozen=True, slots=True)
class Exchange:
    call: Call
    reply: TimedReply
    late_s: float | None = None
    """How long after it was due the call was sent."""

    @property
    def output_tokens(self) -> int:
        return int(self.reply.usage["completion_tokens"]) if self.call.may_end_early else self.call.max_tokens


class Workload(Protocol):
    """Its methods are called by one thread at a time."""

    def __len__(self) -> int: ...

    def take(self) -> Call | None:
        """None if every call that remains has to follow one that is in flight."""

    def finish(self, exchange: Exchange) -> None: ...


class FixedCalls:
    """A workload whose calls do not depend on any reply."""

    def __init__(self, calls: Iterable[Call]) -> None:
        self._calls = list(calls)
        self._remaining = iter(self._calls)

    def __len__(self) -> int:
        return len(self._calls)

    def take(self) -> Call | None:
        return next(self._remaining, None)

    def finish(self, exchange: Exchange) -> None:
        pass


def distinct_calls(prompts: Prompts, purpose: str, count: int, input_tokens: int, output_tokens: int) -> FixedCalls:
    """Calls that share no prefix, and take turns over the servers."""
    return FixedCalls(Call((prompts.tokens(input_tokens, purpose, n),), output_tokens, server=n) for n in range(count))
