"""Figures that follow from a run's exchanges alone."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b
from itertools import pairwise, takewhile
from statistics import mean, median
from typing import Self

import numpy as np

from kvrelay.bench.client import TimedReply
from kvrelay.bench.load.driver import Exchange
from kvrelay.bench.prompts import Tokens


@dataclass(frozen=True, slots=True)
class Spread:
    mean_s: float
    p50_s: float
    p90_s: float
    p99_s: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> Self | None:
        return cls(float(np.mean(seconds)), *np.percentile(seconds, (50, 90, 99)).tolist()) if seconds else None


@dataclass(frozen=True, slots=True, kw_only=True)
class Speed:
    requests: int
    seconds: float
    """From the first request to the last token."""
    requests_per_s: float
    prompt_tokens_per_s: float
    output_tokens_per_s: float
    first_token: Spread | None
    follow_up_first_token: Spread | None
    token_gap: Spread | None
    sent_late: Spread | None

    @classmethod
    def of(cls, exchanges: Sequence[Exchange]) -> Self:
        replies = [each.reply for each in exchanges]
        seconds = max(reply.chunks_at[-1] for reply in replies) - min(reply.sent_at for reply in replies)
        return cls(
            requests=len(exchanges),
            seconds=seconds,
            requests_per_s=len(exchanges) / seconds,
            prompt_tokens_per_s=sum(each.call.prompt_tokens for each in exchanges) / seconds,
            output_tokens_per_s=sum(each.output_tokens for each in exchanges) / seconds,
            first_token=Spread.of([reply.first_token_s for reply in replies]),
            follow_up_first_token=Spread.of([each.reply.first_token_s for each in exchanges if each.call.turn]),
            token_gap=Spread.of([end - start for reply in replies for start, end in pairwise(reply.chunk_times_s)]),
            sent_late=Spread.of([each.late_s for each in exchanges if each.late_s is not None]),
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Hits:
    """Rates are shares of all prompt tokens."""

    rate: float
    rate_by_source: dict[str, float]
    """Of the sources that gave any."""
    ideal_rate: float
    rate_over_ideal: float | None
    hot_share: float | None
    """Of the follow-up turns, those that were served all that the ideal cache would have."""

    @classmethod
    def of(cls, exchanges: Sequence[Exchange], block_tokens: int, earlier: Sequence[Exchange] = ()) -> Self:
        ideal = ideal_hits([*earlier, *exchanges], block_tokens)[len(earlier) :]
        total = sum(each.call.prompt_tokens for each in exchanges)
        cached = sum(each.reply.cached_tokens for each in exchanges)
        by_source = sum((Counter(each.reply.cached_by_source) for each in exchanges), Counter[str]())
        hot = [each.reply.cached_tokens >= best for each, best in zip(exchanges, ideal, strict=True) if each.call.turn]
        return cls(
            rate=cached / total,
            rate_by_source={source: tokens / total for source, tokens in by_source.items()},
            ideal_rate=sum(ideal) / total,
            rate_over_ideal=cached / sum(ideal) if sum(ideal) else None,
            hot_share=sum(hot) / len(hot) if hot else None,
        )


@dataclass(frozen=True, slots=True)
class Drafts:
    acceptance: float
    """Of the draft tokens proposed, the share that the model agreed with."""
    share_of_output: float

    @classmethod
    def of(cls, counters: Mapping[str, float], exchanges: Sequence[Exchange]) -> Self | None:
        proposed, accepted = (counters.get(f"draft_tokens_{what}_total", 0) for what in ("proposed", "accepted"))
        return cls(accepted / proposed, accepted / sum(each.output_tokens for each in exchanges)) if proposed else None


@dataclass(frozen=True, slots=True)
class StreamGaps:
    """Of streams that ran beside the workload."""

    token_gap: Spread | None
    worst_gap_s: float
    tokens_per_s: float

    @classmethod
    def of(cls, streams: Sequence[TimedReply], began: float, ended: float) -> Self:
        """A gap counts if it overlaps that time, or a stream that stood still throughout would show none."""
        pairs = (pair for stream in streams for pair in pairwise(stream.chunks_at))
        gaps = [end - start for start, end in pairs if end > began and start < ended]
        tokens = sum(began < at <= ended for stream in streams for at in stream.chunks_at)
        return cls(Spread.of(gaps), max(gaps, default=0), tokens / (ended - began))


@dataclass(frozen=True, slots=True)
class DecodeStep:
    batch: int
    context_tokens: int
    """The mean, over the steps that were timed."""
    step_s: float
    mean_step_s: float
    """A check on the median, which reads low when steps are uneven."""
    memory_floor_s: float | None = None
    step_over_memory_floor: float | None = None
    experts_touched: float | None = None
    """In one layer by one step, as a mean."""

    @classmethod
    def of(cls, wave: Sequence[Exchange]) -> Self | None:
        """The median gap between the last stream's first token and the first stream's end, if there is such a time."""
        steps = [
            (each.call.prompt_tokens + chunk, gap_s)
            for each, chunks in zip(wave, timed_chunks(wave), strict=True)
            for chunk, gap_s in zip(
                chunks, _gaps(each.reply.chunk_times_s[chunks.start - 1 : chunks.stop]), strict=True
            )
        ]
        if not steps:
            return None
        contexts, gaps = zip(*steps, strict=True)
        return cls(len(wave), round(mean(contexts)), median(gaps), mean(gaps))

    def against(self, memory_floor_s: float) -> Self:
        return replace(self, memory_floor_s=memory_floor_s, step_over_memory_floor=self.step_s / memory_floor_s)


def timed_chunks(wave: Sequence[Exchange]) -> list[range]:
    """Of each stream, the chunks whose whole step lay in the time when all were decoding."""
    times = [each.reply.chunks_at for each in wave]
    all_began, one_ended = max(each[0] for each in times), min(each[-1] for each in times)
    return [range(_first_after(each, all_began), bisect_right(each, one_ended)) for each in times]


def _first_after(times: Sequence[float], moment: float) -> int:
    """The first chunk whose gap begins no sooner than `moment`."""
    first = bisect_left(times, moment)
    return bisect_right(times, times[first]) if first < len(times) else first


def _gaps(times: Sequence[float]) -> Iterator[float]:
    """Chunks that arrived together share the time since the one before them."""
    for (before, _), (at, count) in pairwise(Counter(times).items()):
        yield from [(at - before) / count] * count


def ideal_hits(exchanges: Iterable[Exchange], block_tokens: int) -> list[int]:
    """What one endless cache, shared by all servers and filled in no time, would have served to each exchange."""
    computed: set[bytes] = set()
    hits = []
    for exchange in exchanges:
        # A reply's last token is never fed back, so it has no KV.
        reply = np.array(exchange.reply.token_ids[:-1], dtype=np.int32)
        blocks = list(_block_names(np.concatenate([*exchange.call.pieces, reply]), block_tokens))
        reusable = blocks[: (exchange.call.prompt_tokens - 1) // block_tokens]  # the last token is always computed
        hits.append(block_tokens * len(list(takewhile(computed.__contains__, reusable))))
        computed.update(blocks)
    return hits


def _block_names(tokens: Tokens, block_tokens: int) -> Iterator[bytes]:
    """Not the server's own hashing, whose faults would then go unseen."""
    prefix = blake2b(digest_size=16)
    for end in range(block_tokens, len(tokens) + 1, block_tokens):
        prefix.update(tokens[end - block_tokens : end].tobytes())
        yield prefix.digest()
