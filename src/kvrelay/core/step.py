"""What the scheduler asks of the executor for one step, and what comes back."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from kvrelay.core.request import Logprobs
from kvrelay.core.sampling import SamplingParams

NO_PAGE = -1


class Draw(NamedTuple):
    """How to choose the token that follows a chunk."""

    params: SamplingParams
    seed: int
    generated: int
    """Tokens generated before this one. With `seed` it fixes the random number, whatever the batch."""
    banned: frozenset[int] = frozenset()
    history: "array[int] | None" = None
    """Every token so far, if `params.reads_history`."""


class Chunk(NamedTuple):
    """Consecutive tokens of one request. One token is a decode, more is a prefill; nothing tells them apart."""

    request_id: int
    start: int
    tokens: "array[int]"
    pages: "tuple[array[int], ...]"
    """For each layer group, the page of each block, or NO_PAGE for one that left the window."""
    draw: Draw | None = None
    fed_by: int | None = None
    """If set, the one token is not known yet: it is this draw of the step before."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True, slots=True)
class StepPlan:
    chunks: tuple[Chunk, ...]
    copies: tuple[tuple[int, int], ...] = ()
    """(source page, target page), to be done before the chunks."""


@dataclass(frozen=True, slots=True)
class StepResult:
    tokens: list[int]
    """One for each chunk that has a draw, in the plan's order."""
    logprobs: dict[int, Logprobs] = field(default_factory=dict)
    """By position in `tokens`."""
