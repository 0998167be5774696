"""`kvrelay bench throughput`."""

from typing import Annotated

from typer import Option

from kvrelay.cli import bench_options as shared
from kvrelay.cli.bench_output import show_load_report

DEFAULT_WAVES = 4


@shared.benchmark()
def bench_throughput(
    bench: shared.Bench,
    requests: Annotated[int | None, Option(min=1, help=f"By default, {DEFAULT_WAVES} times the concurrency.")] = None,
    input_tokens: Annotated[int, Option(min=1, help="The length of each prompt.")] = 2048,
    output_tokens: shared.OutputTokens = 128,
    concurrency: Annotated[int, shared.CONCURRENCY] = 64,
    decode_input_tokens: Annotated[
        int | None, Option(min=1, help="The prompts' length when the decode step is timed. By default, the same.")
    ] = None,
    compute_floors: shared.ComputeFloors = False,
) -> None:
    """Compare a server with a pool and one without, on prompts that never hit."""
    from kvrelay.bench.load.throughput import Throughput, run_throughput

    load = Throughput(
        requests=requests or DEFAULT_WAVES * concurrency,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        concurrency=concurrency,
        decode_input_tokens=decode_input_tokens or input_tokens,
    )
    show_load_report(run_throughput(bench.target, load, compute_floors), bench.json, bench.plot)
