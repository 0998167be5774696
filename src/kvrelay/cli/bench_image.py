"""`kvrelay bench image`."""

from typing import Annotated

from typer import Option

from kvrelay.cli import bench_options as shared
from kvrelay.cli.bench_output import save


@shared.benchmark(model="HuggingFaceTB/SmolVLM-256M-Instruct")
def bench_image(
    bench: shared.Bench,
    pixels: Annotated[int, Option(min=16, max=4096, help="The side of the square picture.")] = 512,
    repeats: shared.Repeats = 3,
) -> None:
    """Time the first token of a prompt with a picture, cold and on a hit from another server."""
    bench.require_a_pair()
    from kvrelay.bench.image.report import print_report, save_plot
    from kvrelay.bench.image.run import run_image

    report = run_image(bench.target, pixels, repeats)
    print_report(report)
    save(report, bench.json, bench.plot, save_plot)
