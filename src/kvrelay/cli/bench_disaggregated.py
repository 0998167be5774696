"""`kvrelay bench disaggregated`."""

from typing import Annotated

from typer import Option

from kvrelay.cli import bench_options as shared
from kvrelay.cli.bench_output import show_load_report
from kvrelay.cli.options import finite


@shared.benchmark(has_pool=False)
def bench_disaggregated(
    bench: shared.Bench,
    requests: Annotated[int, Option(min=1, help="How many long prompts are sent.")] = 16,
    input_tokens: Annotated[int, Option(min=1, help="The length of each.")] = 2048,
    concurrency: Annotated[int, Option(min=1, max=shared.MAX_CONCURRENCY, help="The most of them in flight.")] = 2,
    rate: Annotated[
        float | None, Option(min=0.001, callback=finite, help="How many a second. By default, as there is room.")
    ] = None,
    streams: Annotated[int, Option(min=1, max=shared.MAX_CONCURRENCY, help="The streams that run meanwhile.")] = 8,
    stream_tokens: Annotated[int, Option(min=2, help="The length at which a stream is replaced.")] = 512,
) -> None:
    """Compare the token gaps of streams while long prompts arrive, aggregated and disaggregated."""
    from kvrelay.bench.load.disaggregated import Interference, run_disaggregated

    load = Interference(
        requests=requests,
        input_tokens=input_tokens,
        concurrency=concurrency,
        rate=rate,
        streams=streams,
        stream_tokens=stream_tokens,
    )
    show_load_report(run_disaggregated(bench.target, load), bench.json, bench.plot)
