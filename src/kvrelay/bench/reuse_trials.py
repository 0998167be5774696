"""Times one prompt cold, on a local hit, and on a hit from another server, and checks that each was what it claims."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import count, pairwise
from statistics import mean
from typing import Any, Self

from kvrelay.bench.client import ServerClient, TimedReply
from kvrelay.bench.prompts import Tokens
from kvrelay.bench.target import Target
from kvrelay.errors import KvRelayError

SETTLING_TOKENS = 8
USUAL_TOKENS = 32
MAX_STREAM_TOKENS = 960
SHORT_PROMPT_TOKENS = 16
DECODE_TOKENS = 33


@dataclass(frozen=True, slots=True)
class Disturbance:
    """How much a hit that is loading holds up a stream on the same server."""

    usual_gap_s: float
    """The mean, just before the hit is sent."""
    mean_gap_s: float
    """Of the gaps that overlap the time from sending the hit to its first token."""
    worst_gap_s: float
    worst_loading_gap_s: float
    """The worst but for the gap that ends with the hit's first token, whose step computes the hit's last block."""

    @classmethod
    def of(cls, stream: TimedReply, hit: TimedReply) -> Self | None:
        """None if the stream was over before the hit was sent."""
        gaps = list(pairwise(stream.chunks_at[SETTLING_TOKENS:]))
        usual = [end - start for start, end in gaps if end <= hit.sent_at]
        answered_at = hit.chunks_at[0]
        during = [(end - start, end) for start, end in gaps if end > hit.sent_at and start < answered_at]
        if not (usual and during):
            return None
        nearest_first = [gap for gap, _ in sorted(during, key=lambda each: abs(each[1] - answered_at))]
        return cls(mean(usual), mean(nearest_first), max(nearest_first), max(nearest_first[1:] or nearest_first))


@dataclass(frozen=True, slots=True)
class Trial:
    cold_s: float
    local_hit_s: float
    remote_hit_s: float
    decode_s: float
    """A token's time at batch 1, after this prompt."""
    cold_cached_tokens: int
    local_cached_tokens: int
    remote_cached_tokens: int
    disturbance: Disturbance | None
    """From a second hit, so that `remote_hit_s` is that of an idle server."""
    local_disturbance: Disturbance | None
    """The same for a hit in that server's own cache."""


class Trials:
    """`first` computes every prompt, and `second` replays it from the pool."""

    def __init__(self, first: ServerClient, second: ServerClient, target: Target, pause_s: float) -> None:
        self._pause_s = pause_s
        self._first, self._second, self._options = first, second, target.options
        self._prompts = target.prompts(first)
        self._numbers = count()

    def run(self, length: int) -> Trial:
        prompt = self._new_prompt(length)
        cold = self._compute(prompt)
        local = self._ask(self._first, prompt, DECODE_TOKENS)
        self._check_hit(length, local, "device")
        self._first.wait_for_saves()
        remote, pooled = self._replay(prompt), self._only_in_pool(prompt)
        return Trial(
            cold_s=cold.first_token_s,
            local_hit_s=local.first_token_s,
            remote_hit_s=remote.first_token_s,
            decode_s=local.token_gap_s,
            cold_cached_tokens=cold.cached_tokens,
            local_cached_tokens=local.cached_tokens,
            remote_cached_tokens=remote.cached_tokens,
            disturbance=self._disturb(partial(self._replay, pooled)),
            local_disturbance=self._disturb(partial(self._ask, self._second, pooled, 1)),
        )

    def short_decode_s(self) -> float:
        return self._ask(self._first, self._new_prompt(SHORT_PROMPT_TOKENS), DECODE_TOKENS).token_gap_s

    def _compute(self, prompt: Tokens) -> TimedReply:
        reply = self._ask(self._first, prompt, 1)
        if reply.cached_tokens >= self._first.block_tokens:
            raise KvRelayError(f"a new prompt of {len(prompt)} tokens was not cold: {reply.usage}")
        self._first.wait_for_saves()
        time.sleep(self._pause_s)
        return reply

    def _replay(self, prompt: Tokens) -> TimedReply:
        reply = self._ask(self._second, prompt, 1)
        if self._options.direct_reads:  # over a slower link, a server may choose to compute some or all of it
            self._check_hit(len(prompt), reply, "pool")
        return reply

    def _only_in_pool(self, replayed: Tokens) -> Tokens:
        """A prompt as long as `replayed` that the second server has to load."""
        if self._options.urls:  # the cache of somebody's running server is not ours to empty
            self._compute(fresh := self._new_prompt(len(replayed)))
            return fresh
        self._second.wait_for_saves()
        self._second.reset_cache()
        return replayed

    def _disturb(self, send_hit: Callable[[], TimedReply]) -> Disturbance | None:
        room = (self._second.card.get("max_model_len") or MAX_STREAM_TOKENS) - SHORT_PROMPT_TOKENS
        fields = self._prompts.fields(self._second, self._new_prompt(SHORT_PROMPT_TOKENS), min(room, MAX_STREAM_TOKENS))
        replies = stream_beside_hit(self._second, fields, send_hit)
        self._second.wait_for_saves()
        return Disturbance.of(*replies)

    def _new_prompt(self, length: int) -> Tokens:
        return self._prompts.tokens(length, "reuse", next(self._numbers))

    def _ask(self, server: ServerClient, prompt: Tokens, max_tokens: int) -> TimedReply:
        return server.stream(**self._prompts.fields(server, prompt, max_tokens))

    def _check_hit(self, length: int, reply: TimedReply, source: str) -> None:
        block = self._first.block_tokens
        expected = max(1, (length - 1) // block * block)  # the last token is always computed
        if (found := reply.cached_from(source)) < expected:
            raise KvRelayError(
                f"not a hit: {found} of {length} tokens came from the {source}, where {expected} should have; "
                f"are the cache and the pool large enough, and the pool shared? The usage was {reply.usage}"
            )


def stream_beside_hit(
    server: ServerClient, stream_fields: dict[str, Any], send_hit: Callable[[], TimedReply]
) -> tuple[TimedReply, TimedReply]:
    """(stream, hit). The hit is sent once the stream has shown its usual gap, and the stream ends just after it."""
    stream = TimedReply()
    hit: Future[TimedReply] | None = None
    with ThreadPoolExecutor(1) as sender, closing(server.follow(stream, **stream_fields)) as chunks:
        for _ in chunks:
            if hit is None and len(stream.chunk_times_s) > SETTLING_TOKENS + USUAL_TOKENS:
                hit = sender.submit(send_hit)
            elif hit and hit.done() and stream.chunks_at[-1] >= hit.result().chunks_at[0]:
                break
    if hit is None:
        raise KvRelayError(f"{server.url} ended a stream after {len(stream.chunk_times_s)} tokens, despite ignore_eos")
    return stream, hit.result()
