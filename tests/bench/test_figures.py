"""Figures from exchanges whose answers are worked out by hand."""

import numpy as np
import pytest

from kvrelay.bench.client import TimedReply
from kvrelay.bench.load.driver import Call, Exchange
from kvrelay.bench.load.figures import DecodeStep, Drafts, Hits, Speed, StreamGaps, ideal_hits
from kvrelay.bench.load.report import Run, compare
from kvrelay.bench.output import show
from kvrelay.bench.reuse_trials import SETTLING_TOKENS, Disturbance
from kvrelay.bench.target import Conditions


def exchange(prompt, reply=(), times=(1,), sent_at=0, turn=0, **cached):
    usage = {"prompt_tokens_details": {"cached_tokens": sum(cached.values()), "cached_tokens_by_source": cached}}
    call = Call((np.array(prompt, dtype=np.int32),), len(times), turn=turn)
    return Exchange(call, TimedReply(sent_at, list(times), token_ids=list(reply), usage=usage))


@pytest.mark.parametrize(
    ("reply", "prompt", "expected"),
    [
        ((), [1, 2, 3, 4, 9], 4),
        ((), [1, 2, 3, 4], 2),  # the last token has to be computed
        ((), [1, 2, 3, 9, 9], 2),
        ((), [9, 9, 3, 4, 5], 0),  # an equal block after another prefix
        ((5, 6, 7), [1, 2, 3, 4, 5, 6, 7, 8, 9], 6),
        ((5, 6), [1, 2, 3, 4, 5, 6, 7], 4),  # the reply's last token has no KV
    ],
)
def test_ideal_hits(reply, prompt, expected):
    assert ideal_hits([exchange([1, 2, 3, 4], reply), exchange(prompt)], block_tokens=2) == [0, expected]


def test_hits():
    exchanges = [exchange(range(4)), exchange(range(7), turn=1, device=2, pool=2), exchange(range(9), turn=2, pool=2)]
    assert Hits.of(exchanges, block_tokens=2) == Hits(
        rate=0.3, rate_by_source={"device": 0.1, "pool": 0.2}, ideal_rate=0.5, rate_over_ideal=0.6, hot_share=0.5
    )


def test_speed():
    speed = Speed.of(
        [exchange(range(6), times=(1, 2), sent_at=10), exchange(range(4), times=(2, 4), sent_at=11, turn=1)]
    )
    assert (speed.seconds, speed.prompt_tokens_per_s, speed.output_tokens_per_s) == (5, 2, 0.8)
    assert (speed.first_token.p50_s, speed.follow_up_first_token.p50_s, speed.token_gap.mean_s) == (1.5, 2, 1.5)


def test_the_decode_step_is_timed_only_while_every_stream_decodes():
    early, late = exchange(range(10), times=(0, 10, 20, 22, 24)), exchange(range(10), times=(20, 22, 24, 25, 26))
    assert DecodeStep.of([early, late]).against(0.5) == DecodeStep(2, 12, 2, 2, 0.5, 4)
    assert DecodeStep.of([early, exchange([1], times=(30, 31))]) is None


def test_chunks_that_arrive_together_share_their_gap():
    bunched = exchange(range(10), times=(0, 0, 6, 6, 6, 8, 12, 12))
    assert DecodeStep.of([bunched]) == DecodeStep(1, 14, 2, 2)


def test_a_disturbance_counts_the_gaps_that_overlap_the_load():
    stream = TimedReply(0, [*[0] * SETTLING_TOKENS, 10, 11, 12, 14, 18, 30])
    assert Disturbance.of(stream, TimedReply(13, [4])) == Disturbance(1, 3, 4, 2)
    assert Disturbance.of(stream, TimedReply(13, [5.5])) == Disturbance(1, 6, 12, 12)
    assert Disturbance.of(stream, TimedReply(15, [2])) == Disturbance(4 / 3, 4, 4, 4)
    assert Disturbance.of(stream, TimedReply(31, [4])) is None


def test_a_report_shows_what_was_measured_and_takes_labels_as_text(capsys, tmp_path):
    def run(label, seconds):
        exchanges = [exchange(range(4), times=(seconds,))]
        figures = {"speed": Speed.of(exchanges), "hits": Hits.of(exchanges, 2)}
        return Run(label=label, cache_tokens=None, drain_s=None, counters={}, **figures)

    conditions = Conditions(model=r"$\bad$", dtype="float32", device="cpu", hardware="an abacus", pool="no pool")
    report = compare(conditions, {"requests": 1}, [run("[bold]", 4), run(r"$\bad$", 1)])
    show(report, None, tmp_path / "plot.svg")
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("an abacus", "[bold]", "4.000x"))
    assert "token gap" not in shown
    assert "<svg" in (tmp_path / "plot.svg").read_text()


def test_a_streams_gap_counts_if_it_overlaps_the_workload():
    streams = [TimedReply(0, [1, 2, 11, 12, 21, 40]), TimedReply(0, [9, 25])]
    gaps = StreamGaps.of(streams, began=10, ended=20)
    assert (gaps.token_gap.mean_s, gaps.worst_gap_s, gaps.tokens_per_s) == ((9 + 1 + 9 + 16) / 4, 16, 0.2)


def test_drafts_are_set_against_the_tokens_that_really_came():
    call = Call((np.zeros(3, dtype=np.int32),), 100, may_end_early=True)
    ended_early = [Exchange(call, TimedReply(usage={"completion_tokens": 10}))]
    counters = {"draft_tokens_proposed_total": 12, "draft_tokens_accepted_total": 6}
    assert Drafts.of(counters, ended_early) == Drafts(acceptance=0.5, share_of_output=0.6)
    assert Drafts.of({}, ended_early) is None
