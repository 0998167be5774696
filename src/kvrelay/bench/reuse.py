"""`kvrelay bench reuse`: first-token time by prefix length and by where the prefix is, beside this machine's floors."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, Self, TypeVar

from rich.table import Table

from kvrelay.bench import hardware
from kvrelay.bench.model_shape import ModelShape
from kvrelay.bench.output import Lines, Steps, count, ms, plot, progress, ratio, table
from kvrelay.bench.reuse_trials import DECODE_TOKENS, MAX_STREAM_TOKENS, SHORT_PROMPT_TOKENS, Trial, Trials
from kvrelay.bench.reuse_turns import LINES, Turn, TurnRow, Turns, TurnTrial
from kvrelay.bench.target import WRITER_AND_READER, Conditions, Target, TargetOptions

T = TypeVar("T")

_FIRST_TOKEN: Lines = {
    "cold": ("cold_s", ms),
    "local hit": ("local_hit_s", ms),
    "hit from the other server": ("remote_hit_s", ms),
    "copy floor": ("copy_floor_s", ms),
    "one-pass prefill": ("prefill_floor_s", ms),
    "tokens cached, local": ("local_cached_tokens", count),
    "tokens cached, other server": ("remote_cached_tokens", count),
    "cold / other server": ("cold_over_remote_hit", ratio),
    "other server / copy floor": ("remote_hit_over_copy_floor", ratio),
    "cold / one-pass prefill": ("cold_over_prefill_floor", ratio),
}
_STREAM: Lines = {
    "usual gap": ("usual_gap_s", ms),
    "mean gap during the hit": ("mean_gap_s", ms),
    "worst gap while it loads": ("worst_loading_gap_s", ms),
    "worst gap, with its own step": ("worst_gap_s", ms),
    "mean / usual": ("mean_over_usual", ratio),
    "worst while it loads / usual": ("worst_loading_over_usual", ratio),
    "worst / usual": ("worst_over_usual", ratio),
    "mean / beside a local hit": ("mean_over_local", ratio),
    "worst / beside a local hit": ("worst_over_local", ratio),
}
_DECODE: Lines = {
    "a token": ("token_s", ms),
    "memory floor": ("memory_floor_s", ms),
    "a token / memory floor": ("token_over_memory_floor", ratio),
}
_CURVES = {
    "cold": ("cold_s", "o-"),
    "hit from the other server": ("remote_hit_s", "s-"),
    "local hit": ("local_hit_s", "^-"),
    "copy floor": ("copy_floor_s", "k.--"),
    "one-pass prefill": ("prefill_floor_s", "kx:"),
}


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
    mean_over_local: float | None
    worst_over_local: float | None

    @classmethod
    def of(cls, trials: list[Trial]) -> Self | None:
        if not (seen := [trial.disturbance for trial in trials if trial.disturbance]):
            return None
        usual_s = median(each.usual_gap_s for each in seen)
        mean_s, worst_s = median(each.mean_gap_s for each in seen), median(each.worst_gap_s for each in seen)
        loading_s = median(each.worst_loading_gap_s for each in seen)
        local = [trial.local_disturbance for trial in trials if trial.local_disturbance]
        mean_over_local = mean_s / median(each.mean_gap_s for each in local) if local else None
        worst_over_local = worst_s / median(each.worst_gap_s for each in local) if local else None
        over_usual = (mean_s / usual_s, worst_s / usual_s, loading_s / usual_s)
        return cls(usual_s, mean_s, worst_s, loading_s, *over_usual, mean_over_local, worst_over_local)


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
    turns: list[TurnRow]
    decode: list[Decode]

    @property
    def caption(self) -> str:
        return f"{self.in_words}; medians of {len(self.rows[0].trials)}"

    def tables(self) -> list[Table]:
        lengths, contexts = [count(row.tokens) for row in self.rows], [count(d.context_tokens) for d in self.decode]
        headings = [row.heading for row in self.turns]
        turns = [table("First token, by pooled + new tokens", headings, self.turns, LINES)] if self.turns else []
        return [
            table("First token, by prompt length", lengths, self.rows, _FIRST_TOKEN),
            *turns,
            table("A stream on the other server", lengths, [row.stream for row in self.rows], _STREAM),
            table("Decode at batch 1, by context", contexts, self.decode, _DECODE),
        ]

    def save_plot(self, path: Path) -> None:
        lengths = [row.tokens for row in self.rows]
        with plot(path, width_inches=7) as figure:
            axes = figure.subplots()
            for label, (field, style) in _CURVES.items():
                seconds = [getattr(row, field) for row in self.rows]
                if None not in seconds:
                    axes.loglog(lengths, [1000 * each for each in seconds], style, label=label)
            axes.set_title(self.caption, fontsize="medium", parse_math=False)
            axes.set(xlabel="prompt tokens", ylabel="first token (ms)")
            axes.set_xticks(lengths, map(count, lengths))
            axes.set_xticks([], minor=True)
            axes.yaxis.set_major_formatter("{x:g}")
            axes.grid(alpha=0.3)
            axes.legend()


def run_reuse(
    options: TargetOptions, lengths: list[int], turns: list[Turn], repeats: int, pause_s: float, compute_floors: bool
) -> Report:
    target = _target(options, lengths, turns, 1 + repeats)
    with progress(3 + (len(lengths) + len(turns)) * (1 + repeats)) as steps:
        steps.begin("waiting for the servers")
        with target.servers(WRITER_AND_READER) as (first, second):
            trials = Trials(first, second, target, pause_s)
            turn_trials = Turns(first, second, target.prompts(first), pause_s, may_reset=not options.urls)
            by_length = {n: _time(partial(trials.run, n), f"{n:,} tokens", repeats, steps) for n in lengths}
            by_turn = {turn: _time(partial(turn_trials.run, turn), f"{turn} tokens", repeats, steps) for turn in turns}
            steps.begin("decoding after a short prompt")
            _warm_up, *short = (trials.short_decode_s() for _ in range(1 + repeats))
        steps.begin("measuring the floors")  # now that the servers have left the device
        return _report(target, first.card, by_length, by_turn, median(short), compute_floors)


def _target(options: TargetOptions, lengths: list[int], turns: list[Turn], rounds: int) -> Target:
    """The pool has room for the whole run, so that no eviction is timed. The caches are small, to share a device."""
    round_tokens = sum(length + DECODE_TOKENS + 2 * MAX_STREAM_TOKENS for length in (SHORT_PROMPT_TOKENS, *lengths))
    round_tokens += sum(2 * turn.concurrency * turn.new_tokens for turn in turns)
    prefix_tokens = sum({turn.concurrency * turn.pooled_tokens for turn in turns})
    longest = max([*lengths, *(turn.tokens + turn.concurrency * turn.new_tokens for turn in turns)])
    requests = rounds * (1 + len(lengths) + sum(2 * turn.concurrency for turn in turns))
    streams, pool_tokens = max((turn.concurrency for turn in turns), default=1), round_tokens * rounds + prefix_tokens
    cache_tokens = longest * 5 // 4 + 1024
    return Target(options, cache_tokens=cache_tokens, pool_tokens=pool_tokens, streams=streams, requests=requests)


def _time(run: Callable[[], T], name: str, repeats: int, steps: Steps) -> list[T]:
    steps.begin(f"{name}: warming up")
    run()
    timed = []
    for repeat in range(repeats):
        steps.begin(f"{name}: run {repeat + 1} of {repeats}")
        timed.append(run())
    return timed


def _report(
    target: Target,
    card: dict[str, Any],
    by_length: dict[int, list[Trial]],
    by_turn: dict[Turn, list[TurnTrial]],
    short_decode_s: float,
    compute_floors: bool,
) -> Report:
    conditions, lengths = Conditions.of(target, card), list(by_length)
    stated = card.get("engine", {}).get("kv_bytes_per_token")
    token_bytes = (
        stated or ModelShape.read(target.options.model, conditions.dtype, conditions.kv_cache_dtype).kv_bytes_per_token
    )
    copied = {*lengths, *(turn.concurrency * turn.pooled_tokens for turn in by_turn)}
    copy_s = {n: hardware.copy_floor_s(n * token_bytes, hardware.pick_device(conditions.device)) for n in copied}
    decode_s = {length: median(trial.decode_s for trial in trials) for length, trials in by_length.items()}
    decode_s = {SHORT_PROMPT_TOKENS: short_decode_s, **decode_s}
    floors = conditions.measure_floors(target, lengths) if compute_floors else None
    prefill_s = floors.prefill_s if floors else {}
    return Report(
        **asdict(conditions),
        kv_bytes_per_token=token_bytes,
        rows=[Row.of(n, trials, copy_s[n], prefill_s.get(n)) for n, trials in by_length.items()],
        turns=[TurnRow.of(t, trials, copy_s[t.concurrency * t.pooled_tokens]) for t, trials in by_turn.items()],
        decode=[Decode.of(n, token_s, floors.decode.seconds(n) if floors else None) for n, token_s in decode_s.items()],
    )
