"""The reuse benchmark's figures. Their JSON is these classes, field for field."""

from dataclasses import dataclass
from statistics import median
from typing import Self

from kvrelay.bench.conditions import Conditions
from kvrelay.bench.reuse.trials import Trial


@dataclass(frozen=True, slots=True)
class Stream:
    """The token gaps of a stream on the other server, before and while it loads a hit. Medians over the trials."""

    usual_gap_s: float
    mean_gap_s: float
    worst_gap_s: float
    worst_loading_gap_s: float
    mean_over_usual: float
    worst_over_usual: float
    worst_loading_over_usual: float

    @classmethod
    def of(cls, trials: list[Trial]) -> Self | None:
        if not (seen := [trial.disturbance for trial in trials if trial.disturbance]):
            return None
        usual_s = median(each.usual_gap_s for each in seen)
        mean_s, worst_s = median(each.mean_gap_s for each in seen), median(each.worst_gap_s for each in seen)
        gaps = (mean_s, worst_s, median(each.worst_loading_gap_s for each in seen))
        return cls(usual_s, *gaps, *(gap / usual_s for gap in gaps))


@dataclass(frozen=True, slots=True, kw_only=True)
class Row:
    """Median first-token times for one prompt length. A remote hit is a prefix that the other server computed."""

    tokens: int
    cold_s: float
    local_hit_s: float
    remote_hit_s: float
    local_cached_tokens: int
    remote_cached_tokens: int
    copy_floor_s: float
    prefill_floor_s: float | None
    cold_over_remote_hit: float
    remote_hit_over_copy_floor: float
    cold_over_prefill_floor: float | None
    stream: Stream | None
    trials: list[Trial]

    @classmethod
    def of(cls, tokens: int, trials: list[Trial], copy_floor_s: float, prefill_floor_s: float | None) -> Self:
        cold_s = median(trial.cold_s for trial in trials)
        remote_hit_s = median(trial.remote_hit_s for trial in trials)
        return cls(
            tokens=tokens,
            cold_s=cold_s,
            local_hit_s=median(trial.local_hit_s for trial in trials),
            remote_hit_s=remote_hit_s,
            local_cached_tokens=min(trial.local_cached_tokens for trial in trials),
            remote_cached_tokens=min(trial.remote_cached_tokens for trial in trials),
            copy_floor_s=copy_floor_s,
            prefill_floor_s=prefill_floor_s,
            cold_over_remote_hit=cold_s / remote_hit_s,
            remote_hit_over_copy_floor=remote_hit_s / copy_floor_s,
            cold_over_prefill_floor=cold_s / prefill_floor_s if prefill_floor_s else None,
            stream=Stream.of(trials),
            trials=trials,
        )


@dataclass(frozen=True, slots=True)
class Decode:
    """The median time of a token at batch 1."""

    context_tokens: int
    token_s: float
    memory_floor_s: float | None
    token_over_memory_floor: float | None

    @classmethod
    def of(cls, context_tokens: int, token_s: float, memory_floor_s: float | None) -> Self:
        return cls(context_tokens, token_s, memory_floor_s, token_s / memory_floor_s if memory_floor_s else None)


@dataclass(frozen=True, slots=True, kw_only=True)
class Report(Conditions):
    kv_bytes_per_token: int
    rows: list[Row]
    decode: list[Decode]

    @property
    def caption(self) -> str:
        return f"{self.in_words}; medians of {len(self.rows[0].trials)}"
