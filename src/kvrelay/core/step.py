"""What the scheduler asks of the executor for one step, and what comes back."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from kvrelay.core.layout import ceil_div
from kvrelay.core.request import Image, Logprobs
from kvrelay.core.sampling import SamplingParams

if TYPE_CHECKING:
    Ints = array[int]
else:  # plans are decoded by their annotations, and Python 3.11 cannot evaluate the above
    Ints = array

NO_PAGE = -1
BASE_MODEL = 0


class Draw(NamedTuple):
    """How to choose one token."""

    params: SamplingParams
    seed: int
    generated: int
    """Tokens generated before this one. With `seed` it fixes the random number, whatever the batch."""
    banned: frozenset[int] = frozenset()
    """Before `params.min_tokens`, chosen only if nothing else may be."""
    history: Ints | None = None
    """With penalties or a grammar: the request's settled tokens, not a copy. Read them when the step is launched."""
    forbidden: frozenset[int] = frozenset()
    """Never chosen."""
    forced: int | None = None
    """Chosen whatever else is asked, unless a grammar does not allow it yet."""
    unsettled: tuple[int, ...] = ()
    """Tokens of the step before, which come after `history`."""


class StatePages(NamedTuple):
    """Of a hybrid model's chunk: a page for each group of state. They are the same unless it enters a new block."""

    source: Ints
    """The state before the chunk. At position 0 this is the target, which is zeroed first."""
    target: Ints


class Chunk(NamedTuple):
    """Consecutive tokens of one request. One token is a decode, more is a prefill; nothing tells them apart."""

    request_id: int
    start: int
    tokens: Ints
    pages: tuple[Ints, ...]
    """For each attention group, the page of each block, or NO_PAGE for one that left the window."""
    draws: tuple[Draw, ...] = ()
    """For the token behind each of the last few. There are several if the chunk ends in drafts."""
    fed_by: int | None = None
    """If set, the tokens are not known yet, and this is the request's first draw in the step before.

    With a draft head, the chunk is planned as if that step accepted all its drafts. See `corrected`.
    """
    next_token: int | None = None
    """The token that follows, if it is known. If not, there are draws."""
    adapter: int = BASE_MODEL
    images: tuple[Image, ...] = ()
    """Those that have tokens in the chunk."""
    placeholders_behind: int = 0
    """Of the first image, in earlier chunks or in the cache."""
    scores: int | None = None
    """If set, report the logprob of each next token that is known, and this many of the likeliest."""
    state: StatePages | None = None
    positions_saved: int = 0
    """By the images that end before it. See `Image`."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def num_drafts(self) -> int:
        return max(0, len(self.draws) - 1)

    @property
    def drafts(self) -> Ints:
        return self.tokens[len(self.tokens) - self.num_drafts :]

    @property
    def prompt_length(self) -> int:
        """If there are draws."""
        return self.start + len(self.tokens) - self.draws[-1].generated

    def new_pages(self, tokens_per_block: int) -> list[int]:
        """If it enters a new block."""
        blocks = slice(ceil_div(self.start, tokens_per_block), ceil_div(self.end, tokens_per_block))
        return [page for pages in self.pages for page in pages[blocks]] + list(self.state.target if self.state else ())

    def accepted(self, drawn: Sequence[int]) -> Sequence[int]:
        """The leading draws that count: each followed only drafts which the model drew too.

        So a reply is the same with and without drafts, however it is sampled.
        """
        return drawn[: next((i + 1 for i, draft in enumerate(self.drafts) if draft != drawn[i]), len(drawn))]

    def corrected(self, accepted: Sequence[int], num_rejected: int, drafts: Sequence[int]) -> "Chunk":
        """A chunk that is `fed_by` a step with a draft head, once that step's tokens and new drafts are known."""
        tokens, unsettled = array("i", [accepted[-1], *drafts[: self.num_drafts]]), tuple(accepted)
        draws = [draw._replace(generated=draw.generated - num_rejected, unsettled=unsettled) for draw in self.draws]
        return self._replace(start=self.start - num_rejected, tokens=tokens, draws=tuple(draws), fed_by=None)


class PageCopy(NamedTuple):
    """The first `num_tokens` slots of one page, to another."""

    source: int
    target: int
    num_tokens: int
    group: int


@dataclass(frozen=True, slots=True)
class StepPlan:
    chunks: tuple[Chunk, ...]
    copies: tuple[PageCopy, ...] = ()
    """To be done before the chunks."""

    def new_pages(self, tokens_per_block: int) -> list[int]:
        """Those whose first slot a chunk writes. They are zeroed first, so that no page keeps another's bytes."""
        size = tokens_per_block
        return [
            page for chunk in self.chunks if -chunk.start % size < len(chunk.tokens) for page in chunk.new_pages(size)
        ]


@dataclass(frozen=True, slots=True)
class StepResult:
    tokens: list[int]
    """One for each draw, in the plan's order."""
    logprobs: dict[int, Logprobs] = field(default_factory=dict)
    """By position in `tokens`."""
    scores: dict[int, list[Logprobs]] = field(default_factory=dict)
    """By request, as are the next three."""
    drafts: dict[int, list[int]] = field(default_factory=dict)
    """Guesses at what follows the accepted tokens."""
    failures: dict[int, str] = field(default_factory=dict)
    """Why a request cannot go on. Nothing that its chunk computed is kept."""
    corrected: dict[int, Chunk] = field(default_factory=dict)
    """Each chunk that was planned while its drafts were still being made, as it was really computed."""
    overflows: dict[int, int] = field(default_factory=dict)
    """By request, the first position whose KV or logits were not finite. Nothing from there on is right."""
    images_encoded: int = 0
