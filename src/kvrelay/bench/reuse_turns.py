"""Times an agent's turn: a prefix that another server computed, and new tokens after it. Alone, or several at once."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count
from statistics import median
from typing import NamedTuple, Self

import numpy as np

from kvrelay.bench.client import ServerClient, TimedReply
from kvrelay.bench.output import Lines, ms, percent, ratio
from kvrelay.bench.output import count as number
from kvrelay.bench.prompts import Prompts, Tokens

DEFAULT_NEW_TOKENS = 16
LINES: Lines = {
    "hit from the other server": ("remote_hit_s", ms),
    "local hit": ("local_hit_s", ms),
    "copy floor": ("copy_floor_s", ms),
    "tokens cached, other server": ("remote_cached_tokens", number),
    "tokens cached, local": ("local_cached_tokens", number),
    "read in place": ("in_place_share", percent),
    "loaded layer by layer": ("by_layer_share", percent),
    "other server / copy floor": ("remote_hit_over_copy_floor", ratio),
    "other server / local hit": ("remote_hit_over_local_hit", ratio),
}


class Turn(NamedTuple):
    pooled_tokens: int
    new_tokens: int
    concurrency: int = 1

    @property
    def tokens(self) -> int:
        return self.concurrency * (self.pooled_tokens + self.new_tokens)

    def __str__(self) -> str:
        return f"{self.concurrency} x " * (self.concurrency > 1) + f"{self.pooled_tokens:,} + {self.new_tokens:,}"


def plan_turns(lengths: list[int], new_tokens: list[int], concurrency: int) -> list[Turn]:
    """Hits at once are timed only for the shortest turn, since all of them must fit in the cache."""
    together = [Turn(min(lengths), min(new_tokens, default=DEFAULT_NEW_TOKENS), concurrency)] * (concurrency > 1)
    return [Turn(length, new) for length in lengths for new in new_tokens] + together


@dataclass(frozen=True, slots=True)
class TurnTrial:
    """Times run until every request has its first token. Counts are the least of any request."""

    remote_hit_s: float
    local_hit_s: float
    remote_cached_tokens: int
    local_cached_tokens: int
    in_place_share: float | None
    """Of the pages that were loaded, those copied straight from the pool's memory."""
    by_layer_share: float | None
    """And those that arrived while the model computed."""


@dataclass(frozen=True, slots=True, kw_only=True)
class TurnRow:
    pooled_tokens: int
    new_tokens: int
    concurrency: int
    remote_hit_s: float
    local_hit_s: float
    copy_floor_s: float
    remote_cached_tokens: int
    local_cached_tokens: int
    in_place_share: float | None
    by_layer_share: float | None
    remote_hit_over_copy_floor: float
    remote_hit_over_local_hit: float
    trials: list[TurnTrial]

    @property
    def heading(self) -> str:
        return str(Turn(self.pooled_tokens, self.new_tokens, self.concurrency))

    @classmethod
    def of(cls, turn: Turn, trials: list[TurnTrial], copy_floor_s: float) -> Self:
        remote_s, local_s = median(each.remote_hit_s for each in trials), median(each.local_hit_s for each in trials)
        shares = [each.in_place_share for each in trials if each.in_place_share is not None]
        by_layer = [each.by_layer_share for each in trials if each.by_layer_share is not None]
        return cls(
            **turn._asdict(),
            remote_hit_s=remote_s,
            local_hit_s=local_s,
            copy_floor_s=copy_floor_s,
            remote_cached_tokens=min(each.remote_cached_tokens for each in trials),
            local_cached_tokens=min(each.local_cached_tokens for each in trials),
            in_place_share=min(shares, default=None),
            by_layer_share=min(by_layer, default=None),
            remote_hit_over_copy_floor=remote_s / copy_floor_s,
            remote_hit_over_local_hit=remote_s / local_s,
            trials=trials,
        )


class Turns:
    """`first` computes the prefixes, and `second` answers the turns."""

    def __init__(
        self, first: ServerClient, second: ServerClient, prompts: Prompts, pause_s: float, *, may_reset: bool
    ) -> None:
        self._first, self._second, self._pause_s = first, second, pause_s
        self._prompts, self._may_reset = prompts, may_reset
        self._numbers = count()
        self._prefixes: list[Tokens] = []

    def run(self, turn: Turn) -> TurnTrial:
        self._put_only_in_pool(turn)
        before = self._pages_loaded()
        remote = self._ask(turn)
        loaded, in_place, by_layer = (now - then for now, then in zip(self._pages_loaded(), before, strict=True))
        local = self._ask(turn)
        return TurnTrial(
            remote_hit_s=_until_all_have_begun(remote),
            local_hit_s=_until_all_have_begun(local),
            remote_cached_tokens=min(reply.cached_from("pool") for reply in remote),
            local_cached_tokens=min(reply.cached_from("device") for reply in local),
            in_place_share=in_place / loaded if loaded else None,
            by_layer_share=by_layer / loaded if loaded else None,
        )

    def _put_only_in_pool(self, turn: Turn) -> None:
        """The cache of somebody's running server is not ours to empty, so it gets new prefixes each time."""
        if self._may_reset:
            self._second.reset_cache()
        if not self._may_reset or list(map(len, self._prefixes)) != [turn.pooled_tokens] * turn.concurrency:
            self._prefixes = [self._tokens(turn.pooled_tokens) for _ in range(turn.concurrency)]
            for prefix in self._prefixes:
                self._first.stream(**self._prompts.fields(self._first, np.append(prefix, self._tokens(1)), 1))
                self._first.wait_for_saves()
            time.sleep(self._pause_s)

    def _ask(self, turn: Turn) -> list[TimedReply]:
        prompts = [np.append(prefix, self._tokens(turn.new_tokens)) for prefix in self._prefixes]
        requests = [self._prompts.fields(self._second, prompt, 1) for prompt in prompts]
        with ThreadPoolExecutor(len(requests)) as senders:
            replies = list(senders.map(lambda fields: self._second.stream(**fields), requests))
        self._second.wait_for_saves()
        return replies

    def _pages_loaded(self) -> list[float]:
        metrics = self._second.metrics() if self._second.engine else {}
        return [metrics.get(f"pool_pages_{how}_total", 0) for how in ("loaded", "read_directly", "loaded_by_layer")]

    def _tokens(self, length: int) -> Tokens:
        return self._prompts.tokens(length, "turn", next(self._numbers))


def _until_all_have_begun(replies: list[TimedReply]) -> float:
    return max(reply.chunks_at[0] for reply in replies) - min(reply.sent_at for reply in replies)
