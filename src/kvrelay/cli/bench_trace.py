"""`kvrelay bench trace`."""

from typing import Annotated

from typer import Option

from kvrelay.cli import bench_options as shared
from kvrelay.cli.bench_output import show_load_report
from kvrelay.cli.options import finite

CLOSED_LOOP_CONCURRENCY = 4
PACED_CONCURRENCY = 256


@shared.benchmark()
def bench_trace(
    bench: shared.Bench,
    trace: shared.Trace,
    limit: shared.Limit = None,
    tokens_per_id: shared.TokensPerId = 512,
    max_output_tokens: shared.MaxOutputTokens = None,
    rate_scale: Annotated[
        float | None,
        Option(
            min=0.001, callback=finite, help="Follow the timestamps, this many times as fast. By default, ignore them."
        ),
    ] = None,
    concurrency: Annotated[int | None, shared.CONCURRENCY] = None,
    servers: shared.NumServers = None,
) -> None:
    """Replay a trace on servers that take turns, and compare the hit rate with the ideal."""
    num_servers = bench.count_servers(servers)
    from kvrelay.bench.load.trace import Replay, run_trace

    replay = Replay(
        limit=limit,
        tokens_per_id=tokens_per_id,
        max_output_tokens=max_output_tokens,
        rate_scale=rate_scale,
        concurrency=concurrency or (PACED_CONCURRENCY if rate_scale else CLOSED_LOOP_CONCURRENCY),
        servers=num_servers,
    )
    show_load_report(run_trace(bench.target, trace, replay), bench.json, bench.plot)
