"""`kvrelay bench throughput`."""

from typing import Annotated

from typer import Context, Option

from kvrelay.cli import bench_options as shared
from kvrelay.cli.bench_output import show_load_report
from kvrelay.cli.options import SMALL_MODEL, Config, Device, Dtype, LoadFormat, Model, Store, StoreKind
from kvrelay.cli.signals import interrupt_on_signals

DEFAULT_WAVES = 4


def bench_throughput(
    context: Context,
    requests: Annotated[int | None, Option(min=1, help=f"By default, {DEFAULT_WAVES} times the concurrency.")] = None,
    input_tokens: Annotated[int, Option(min=1, help="The length of each prompt.")] = 2048,
    output_tokens: shared.OutputTokens = 128,
    concurrency: Annotated[int, shared.CONCURRENCY] = 64,
    decode_input_tokens: Annotated[
        int | None, Option(min=1, help="The prompts' length when the decode step is timed. By default, the same.")
    ] = None,
    compute_floors: shared.ComputeFloors = False,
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
    """Compare a server with a pool and one without, on prompts that never hit."""
    interrupt_on_signals()
    from kvrelay.bench.load.throughput import Throughput, run_throughput

    load = Throughput(
        requests=requests or DEFAULT_WAVES * concurrency,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        concurrency=concurrency,
        decode_input_tokens=decode_input_tokens or input_tokens,
    )
    show_load_report(run_throughput(shared.target_options(context), load, compute_floors), json, plot)
