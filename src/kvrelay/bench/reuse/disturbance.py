"""How much a hit that is loading holds up a stream on the same server."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from statistics import mean
from typing import Any, Self

from kvrelay.bench.client import ServerClient, TimedReply
from kvrelay.errors import KvRelayError

SETTLING_TOKENS = 8
USUAL_TOKENS = 32
MAX_STREAM_TOKENS = 960


@dataclass(frozen=True, slots=True)
class Disturbance:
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
