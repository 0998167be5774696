"""`kvrelay bench trace`."""

import math
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Context, Option

from kvrelay.cli import bench_options as shared
from kvrelay.cli.bench_output import show_load_report
from kvrelay.cli.options import SMALL_MODEL, Config, Device, Dtype, LoadFormat, Model, Store, StoreKind
from kvrelay.cli.signals import interrupt_on_signals

CLOSED_LOOP_CONCURRENCY = 4
PACED_CONCURRENCY = 256


def bench_trace(
    context: Context,
    trace: Annotated[Path, Argument(help="In Mooncake's format: JSON lines, plain or gzipped.")],
    limit: Annotated[int | None, Option(min=1, help="Replay only this many requests from the start.")] = None,
    tokens_per_id: Annotated[int, Option(min=1, max=4096, help="Scales the prompts. 512 keeps their lengths.")] = 512,
    max_output_tokens: Annotated[int | None, Option(min=1, help="Cut longer replies to this.")] = None,
    rate_scale: Annotated[
        float | None, Option(min=0.001, help="Follow the timestamps, this many times as fast. By default, ignore them.")
    ] = None,
    concurrency: Annotated[int | None, shared.CONCURRENCY] = None,
    servers: shared.NumServers = None,
    model: Model = SMALL_MODEL,
    dtype: Dtype = None,
    device: Device = None,
    load_format: LoadFormat = None,
    config: Config = None,
    server: shared.Urls = None,
    store: Store = StoreKind.FOLDER,
    segment_size: shared.SegmentSize = None,
    cache_tokens: shared.CacheTokens = None,
    direct_reads: shared.DirectReads = True,
    seed: shared.Seed = 0,
    json: shared.Json = None,
    plot: shared.Plot = None,
) -> None:
    """Replay a trace on servers that take turns, and compare the hit rate with the ideal."""
    if rate_scale and not math.isfinite(rate_scale):
        raise BadParameter("it must be a finite number", param_hint="--rate-scale")
    num_servers = shared.count_servers(server, servers)
    interrupt_on_signals()
    from kvrelay.bench.load.trace import Replay, run_trace

    replay = Replay(
        limit=limit,
        tokens_per_id=tokens_per_id,
        max_output_tokens=max_output_tokens,
        rate_scale=rate_scale,
        concurrency=concurrency or (PACED_CONCURRENCY if rate_scale else CLOSED_LOOP_CONCURRENCY),
        servers=num_servers,
    )
    show_load_report(run_trace(shared.target_options(context), trace, replay), json, plot)
