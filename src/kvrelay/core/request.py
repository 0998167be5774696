"""What goes into the engine, and what comes out."""

import reprlib
from array import array
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from kvrelay.core.retention import Retention
from kvrelay.core.sampling import SamplingParams
from kvrelay.errors import RequestError

Source = Literal["device", "host", "disk", "pool"]
FinishReason = Literal["stop", "length"]
MissReason = Literal[
    "new_prompt",
    "diverged",
    "image_changed",
    "adapter_changed",
    "evicted",
    "no_snapshot",
    "outrun",
    "load_failed",
    "pool_unavailable",
    "prompt_scored",
    "reuse_disabled",
]


@dataclass(frozen=True, slots=True)
class Image:
    """The prompt tokens from `start` to `end` hold this image's placeholders, and perhaps markers between them."""

    start: int
    end: int
    digest: bytes | None
    """Of its content and of the processor's settings. With None, nothing from `start` on is reused or stored."""
    data: bytes
    """What the model's vision encoder takes."""
    attends_both_ways: bool = False
    """Each of its tokens sees all the others, so no chunk may end inside it. One may begin there."""
    columns: int = 0
    """If not 0, its tokens are a grid this wide. RoPE turns them by row and column, and text goes on from the last."""

    @property
    def positions_saved(self) -> int:
        """By how much it leaves RoPE's positions behind the indices of the tokens that follow."""
        length = self.end - self.start
        return length - max(self.columns, length // self.columns) if self.columns else 0


@dataclass(frozen=True, slots=True)
class ThoughtBudget:
    """A thought is what follows the tokens of `opening`. After `max_tokens` of it, the next token is `closing`."""

    max_tokens: int
    opening: tuple[int, ...]
    closing: int
    begun_at: int | None = None
    """The position of the thought's first token, if the prompt ends within one."""


@dataclass(frozen=True, slots=True)
class Request:
    id: int
    """Never used twice on one engine."""
    prompt: Sequence[int]
    params: SamplingParams
    cache_salt: str | None = None
    conversation_id: str | None = None
    retention: Retention | None = None
    adapter: str | None = None
    """The name of one of the server's LoRA adapters."""
    images: tuple[Image, ...] = ()
    """In the order of the prompt."""
    hands_off: bool = False
    """Stop at the first token, and hold the prompt's pages for another server to take."""
    ticket: str | None = None
    """Take the prompt's pages from the server that gave this."""
    bad_sequences: tuple[tuple[int, ...], ...] = ()
    """`params.bad_words` as tokens, since the engine reads no text."""
    thought_budget: ThoughtBudget | None = None
    """The same for `params.thinking_token_budget`."""


@dataclass(frozen=True, slots=True)
class CachedTokens:
    """The prompt tokens that were not computed, by where their KV came from."""

    device: int = 0
    host: int = 0
    disk: int = 0
    pool: int = 0

    @property
    def total(self) -> int:
        return self.device + self.host + self.disk + self.pool


@dataclass(frozen=True, slots=True)
class CacheMiss:
    """The first thing that kept a hit from being longer, and the position in the prompt at which it did."""

    reason: MissReason
    at_token: int


@dataclass(frozen=True, slots=True)
class Logprobs:
    """Of the model's own distribution, before temperature, penalties and bias."""

    chosen: float
    top: tuple[tuple[int, float], ...]
    """(token, logprob), likeliest first."""
    rank: int | None = None
    """Of a prompt's token: how many tokens were at least as likely, so 1 for the likeliest."""


@dataclass(frozen=True, slots=True)
class Phase:
    """In seconds from the request's arrival at the engine."""

    start: float
    end: float


@dataclass(slots=True)  # not frozen, which would make it four times as slow to create
class Token:
    """One generated token. A token that stops the request is delivered too."""

    request_id: int
    token: int
    cached: CachedTokens | None = None
    """Set on a request's first token only."""
    finish_reason: FinishReason | None = None
    logprobs: Logprobs | None = None
    prompt_logprobs: tuple[Logprobs, ...] | None = None
    """On the first token, if asked for: one for each prompt token but the first."""
    queued_seconds: float | None = None
    """On the first token: from the request's arrival to its admission."""
    ticket: str | None = None
    """On the only token of a request that `hands_off`."""
    miss: CacheMiss | None = None
    """On the first token, if pages were on offer and were computed all the same."""
    lookup: Phase | None = None
    load: Phase | None = None
    """On the first token: the request's first lookup and its first load, if they have ended."""


@dataclass(frozen=True, slots=True)
class Failure:
    """The end of a request that the engine refused or gave up on."""

    request_id: int
    kind: Literal["invalid", "overloaded", "engine"]
    message: str
    field: str = ""


Output = Token | Failure


def check_ids(field: str, tokens: Collection[int], vocab_size: int) -> None:
    if tokens and not _are_below(tokens, vocab_size):
        bad = reprlib.repr(next(token for token in tokens if not 0 <= token < vocab_size))
        raise RequestError(field, f"{field} has token id {bad}, outside the vocabulary of {vocab_size}")


def _are_below(tokens: Collection[int], limit: int) -> bool:
    """Four times as fast as Python's `min` and `max`, which take a millisecond for a long prompt."""
    try:
        return bool(np.frombuffer(array("I", tokens), np.uint32).max() < limit)
    except OverflowError:  # negative, or beyond 32 bits
        return False
