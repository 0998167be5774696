"""The reuse benchmark: first-token time by prefix length and by where the prefix is, beside this machine's floors."""

from dataclasses import asdict, dataclass
from statistics import median
from typing import Any

from kvrelay.bench import hardware
from kvrelay.bench.conditions import Conditions
from kvrelay.bench.model_shape import ModelShape
from kvrelay.bench.progress import Steps, progress
from kvrelay.bench.reuse.disturbance import MAX_STREAM_TOKENS
from kvrelay.bench.reuse.report import Decode, Report, Row
from kvrelay.bench.reuse.trials import DECODE_TOKENS, SHORT_PROMPT_TOKENS, Trial, Trials
from kvrelay.bench.target import ServerPlan, Target, TargetOptions

# The second server lends nothing, so that every page it reads lies in another process's memory.
_SERVERS = (ServerPlan("server A"), ServerPlan("server B", lends=False))


@dataclass(frozen=True, slots=True)
class _Timings:
    card: dict[str, Any]
    trials: dict[int, list[Trial]]
    short_decode_s: float


def run_reuse(options: TargetOptions, lengths: list[int], repeats: int, compute_floors: bool) -> Report:
    # The pool has room for the whole run, so that no eviction is timed. The caches are small, as they share a device.
    round_tokens = sum(length + DECODE_TOKENS + MAX_STREAM_TOKENS for length in (SHORT_PROMPT_TOKENS, *lengths))
    target = Target(options, cache_tokens=max(lengths) * 5 // 4 + 1024, pool_tokens=round_tokens * (1 + repeats))
    with progress(3 + len(lengths) * (1 + repeats)) as steps:
        steps.begin("waiting for the servers")
        with target.servers(_SERVERS) as (first, second):
            trials = Trials(first, second, target)
            by_length = {length: _time_length(trials, length, repeats, steps) for length in lengths}
            steps.begin("decoding after a short prompt")
            _warm_up, *short = (trials.short_decode_s() for _ in range(1 + repeats))
        steps.begin("measuring the floors")  # now that the servers have left the device
        return _report(target, _Timings(first.card, by_length, median(short)), compute_floors)


def _time_length(trials: Trials, length: int, repeats: int, steps: Steps) -> list[Trial]:
    steps.begin(f"{length:,} tokens: warming up")
    trials.run(length)
    timed = []
    for repeat in range(repeats):
        steps.begin(f"{length:,} tokens: run {repeat + 1} of {repeats}")
        timed.append(trials.run(length))
    return timed


def _report(target: Target, timings: _Timings, compute_floors: bool) -> Report:
    conditions, lengths = Conditions.of(target, timings.card), list(timings.trials)
    stated = timings.card.get("engine", {}).get("kv_bytes_per_token")
    token_bytes = stated or ModelShape.read(target.options.model, conditions.dtype).kv_bytes_per_token
    copy_s = {n: hardware.copy_floor_s(n * token_bytes, hardware.pick_device(conditions.device)) for n in lengths}
    decode_s = {length: median(trial.decode_s for trial in trials) for length, trials in timings.trials.items()}
    decode_s = {SHORT_PROMPT_TOKENS: timings.short_decode_s, **decode_s}
    floors = conditions.measure_floors(target, lengths) if compute_floors else None
    prefill_s = floors.prefill_s if floors else {}
    return Report(
        **asdict(conditions),
        kv_bytes_per_token=token_bytes,
        rows=[Row.of(n, trials, copy_s[n], prefill_s.get(n)) for n, trials in timings.trials.items()],
        decode=[Decode.of(n, token_s, floors.decode_s(n) if floors else None) for n, token_s in decode_s.items()],
    )
