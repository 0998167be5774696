"""`kvrelay bench reuse`."""

from typing import Annotated

from typer import BadParameter, Option

from kvrelay.cli import bench_options as shared
from kvrelay.cli.bench_output import save

MIN_LENGTH = 64


@shared.benchmark()
def bench_reuse(
    bench: shared.Bench,
    lengths: Annotated[str, Option(help="Prompt lengths in tokens, with commas between.")] = "512,2048",
    repeats: shared.Repeats = 3,
    compute_floors: shared.ComputeFloors = False,
) -> None:
    """Time the first token cold, on a local hit, and on a hit from another server."""
    bench.require_a_pair()
    prompt_lengths = _parse_lengths(lengths)
    from kvrelay.bench.reuse.plot import save_plot
    from kvrelay.bench.reuse.run import run_reuse
    from kvrelay.bench.reuse.table import print_report

    report = run_reuse(bench.target, prompt_lengths, repeats, compute_floors)
    print_report(report)
    save(report, bench.json, bench.plot, save_plot)


def _parse_lengths(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not words or not all(word.isdecimal() and int(word) >= MIN_LENGTH for word in words):
        raise BadParameter(f"write numbers of at least {MIN_LENGTH}, such as 512,2048", param_hint="--lengths")
    return sorted(set(map(int, words)))
