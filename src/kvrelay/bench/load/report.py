"""The figures of a benchmark under load. Their JSON is these classes, field for field."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from kvrelay.bench.conditions import Conditions
from kvrelay.bench.load.figures import DecodeStep, Drafts, Hits, Speed, StreamGaps


@dataclass(frozen=True, slots=True, kw_only=True)
class Run:
    """The workload, once, on one set of servers."""

    label: str
    cache_tokens: int | None
    """The smallest that a server ended up with, which on a crowded device is less than was asked for."""
    speed: Speed
    hits: Hits
    saved_share: float | None = None
    """Of the whole pages computed, those that reached the pool."""
    drain_s: float | None
    """From the last token until no save was pending."""
    counters: dict[str, float]
    """What the run added to the servers' counters."""
    decode: DecodeStep | None = None
    drafts: Drafts | None = None
    streams: StreamGaps | None = None
    computed_again_share: float | None = None
    """Of the prompt tokens that the context server computed, those that the generation server computed too."""
    throughput_over_first: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Report(Conditions):
    workload: dict[str, Any]
    runs: list[Run]

    @property
    def caption(self) -> str:
        given = (f"{name.replace('_', ' ')} {value}" for name, value in self.workload.items() if value is not None)
        return f"{self.in_words}\n{', '.join(given)}"


def compare(conditions: Conditions, workload: dict[str, Any], runs: list[Run]) -> Report:
    """Sets each run's throughput against the first's."""
    first, *others = runs
    base = first.speed.output_tokens_per_s
    others = [replace(run, throughput_over_first=run.speed.output_tokens_per_s / base) for run in others]
    return Report(**asdict(conditions), workload=workload, runs=[first, *others])
