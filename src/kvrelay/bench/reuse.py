"""The reuse benchmark: first-token time by prefix length and by where the prefix is, beside this machine's floors."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from kvrelay.bench import hardware
from kvrelay.bench.client import ServerClient
from kvrelay.bench.cluster import Cluster
from kvrelay.bench.model_shape import ModelShape
from kvrelay.bench.progress import BeginStep, progress
from kvrelay.bench.reuse_report import Decode, Report, Row
from kvrelay.bench.reuse_trials import DECODE_TOKENS, SHORT_PROMPT_TOKENS, Trial, Trials
from kvrelay.config.load import load_settings
from kvrelay.config.settings import Settings
from kvrelay.config.sizes import parse_size
from kvrelay.errors import ConfigError
from kvrelay.model.files import resolve_model

Pair = tuple[ServerClient, ServerClient]


@dataclass(frozen=True, slots=True, kw_only=True)
class ReuseOptions:
    model: str
    config: Path | None
    overrides: dict[str, Any]
    """Settings that beat those in `config`."""
    urls: list[str]
    """Two running servers, or none to start them here."""
    store: str
    segment_size: str | None
    cache_tokens: int | None
    lengths: list[int]
    repeats: int
    seed: int
    compute_floors: bool


@dataclass(frozen=True, slots=True)
class _Timings:
    engine: dict[str, Any]
    """What the first server says of itself. Empty if it is not kvrelay."""
    trials: dict[int, list[Trial]]
    short_decode_s: float


def run_reuse(options: ReuseOptions) -> Report:
    settings = load_settings(options.model, options.config, **options.overrides)
    with progress(3 + len(options.lengths) * (1 + options.repeats)) as begin_step:
        begin_step("starting the servers" if not options.urls else "reaching the servers")
        with _connect(options.urls) if options.urls else _launch(options, settings) as servers:
            timings = _time_servers(servers, options, begin_step)
        begin_step("measuring the floors")  # now that the servers have left the device
        return _report(options, settings, timings)


@contextmanager
def _connect(urls: list[str]) -> Iterator[Pair]:
    with closing(ServerClient(urls[0])) as first, closing(ServerClient(urls[1])) as second:
        yield first, second


@contextmanager
def _launch(options: ReuseOptions, settings: Settings) -> Iterator[Pair]:
    resolve_model(options.model, weights=settings.load_format != "dummy")  # one download, not two at once
    cache = {"max_tokens": _cache_tokens(options, settings)}
    common = {"config": options.config, "kv_cache_config": cache, **options.overrides}
    with Cluster() as cluster:
        pool = cluster.start_pool(options.store, _pool_bytes(options, settings))
        # The second server lends nothing, so that every page it reads lies in another process's memory.
        lending_nothing = pool | {"segment_size": 0} if "segment_size" in pool else pool
        first = cluster.start_server("server A", options.model, **common, **pool)
        second = cluster.start_server("server B", options.model, **common, **lending_nothing)
        yield first.wait_ready().client, second.wait_ready().client


def _cache_tokens(options: ReuseOptions, settings: Settings) -> int:
    """Little more than the longest prompt, since the two servers share one device."""
    return options.cache_tokens or settings.kv_cache_config.max_tokens or max(options.lengths) * 5 // 4 + 1024


def _pool_bytes(options: ReuseOptions, settings: Settings) -> int:
    """Room for every prompt of the run, so that no eviction is timed."""
    if options.segment_size is not None:
        try:
            return parse_size(options.segment_size)
        except ValueError as error:
            raise ConfigError(f"--segment-size: {error}") from None
    tokens_per_round = sum(length + DECODE_TOKENS for length in (SHORT_PROMPT_TOKENS, *options.lengths))
    return ModelShape.read(options.model, settings.dtype).pool_bytes(tokens_per_round * (1 + options.repeats))


def _time_servers(servers: Pair, options: ReuseOptions, begin_step: BeginStep) -> _Timings:
    engine = servers[0].model_card().get("engine", {})
    vocab_size = engine.get("vocab_size") or ModelShape.read(options.model, "auto").vocab_size
    trials = Trials(*servers, vocab_size, options.seed)
    by_length = {length: _time_length(trials, length, options.repeats, begin_step) for length in options.lengths}
    begin_step("decoding after a short prompt")
    _warm_up, *short = (trials.short_decode_s() for _ in range(1 + options.repeats))
    return _Timings(engine, by_length, median(short))


def _time_length(trials: Trials, length: int, repeats: int, begin_step: BeginStep) -> list[Trial]:
    begin_step(f"{length:,} tokens: warming up")
    trials.run(length)
    timed = []
    for repeat in range(repeats):
        begin_step(f"{length:,} tokens: run {repeat + 1} of {repeats}")
        timed.append(trials.run(length))
    return timed


def _report(options: ReuseOptions, settings: Settings, timings: _Timings) -> Report:
    dtype = timings.engine.get("dtype", settings.dtype)
    device = hardware.pick_device(timings.engine.get("device", settings.device))
    token_bytes = timings.engine.get("kv_bytes_per_token") or ModelShape.read(options.model, dtype).kv_bytes_per_token
    copy_s = {length: hardware.copy_floor_s(length * token_bytes, device) for length in options.lengths}
    decode_s = {length: median(trial.decode_s for trial in trials) for length, trials in timings.trials.items()}
    decode_s = {SHORT_PROMPT_TOKENS: timings.short_decode_s, **decode_s}
    prefill_floors_s, decode_floors_s = {}, {}
    if options.compute_floors:
        from kvrelay.bench.compute_floors import measure  # it imports transformers' models, which takes seconds

        floors = measure(options.model, dtype, str(device), settings.load_format, options.lengths)
        prefill_floors_s, decode_floors_s = floors.prefill_s, {length: floors.decode_s(length) for length in decode_s}
    return Report(
        model=options.model,
        dtype=dtype,
        hardware=hardware.describe(device),
        pool=" and ".join(options.urls) or f"{options.store} pool",
        kv_bytes_per_token=token_bytes,
        rows=[Row.of(n, trials, copy_s[n], prefill_floors_s.get(n)) for n, trials in timings.trials.items()],
        decode=[Decode.of(n, token_s, decode_floors_s.get(n)) for n, token_s in decode_s.items()],
    )
