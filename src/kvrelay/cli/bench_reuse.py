"""`kvrelay bench reuse`."""

from typing import Annotated

from typer import BadParameter, Context, Option

from kvrelay.cli import bench_options as shared
from kvrelay.cli.bench_output import save
from kvrelay.cli.options import SMALL_MODEL, Config, Device, Dtype, LoadFormat, Model, Store, StoreKind
from kvrelay.cli.signals import interrupt_on_signals

MIN_LENGTH = 64


def bench_reuse(
    context: Context,
    lengths: Annotated[str, Option(help="Prompt lengths in tokens, with commas between.")] = "512,2048",
    repeats: Annotated[int, Option(min=1, help="Timed runs at each length, after one to warm up.")] = 3,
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
    """Time the first token cold, on a local hit, and on a hit from another server."""
    if server and len(server) != 2:
        raise BadParameter("give it exactly twice", param_hint="--server")
    prompt_lengths = _parse_lengths(lengths)
    interrupt_on_signals()
    from kvrelay.bench.reuse.plot import save_plot
    from kvrelay.bench.reuse.run import run_reuse
    from kvrelay.bench.reuse.table import print_report

    report = run_reuse(shared.target_options(context), prompt_lengths, repeats, compute_floors)
    print_report(report)
    save(report, json, plot, save_plot)


def _parse_lengths(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not words or not all(word.isdecimal() and int(word) >= MIN_LENGTH for word in words):
        raise BadParameter(f"write numbers of at least {MIN_LENGTH}, such as 512,2048", param_hint="--lengths")
    return sorted(set(map(int, words)))
