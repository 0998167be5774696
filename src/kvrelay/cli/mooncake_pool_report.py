"""`kvrelay mooncake-pool-report`."""

from pathlib import Path
from typing import Annotated

from typer import Option, echo


def mooncake_pool_report(
    run_dir: Annotated[Path, Option(file_okay=False, help="The run_dir of the pool's servers and master.")],
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
    chart: Annotated[Path | None, Option(metavar="FILE", help="Also draw a chart: .png, .svg or .pdf.")] = None,
) -> None:
    """Show the capacity that a Mooncake pool had, and where its pages landed."""
    from kvrelay.bench.pool_report import build_report
    from kvrelay.bench.pool_report_output import print_report
    from kvrelay.system.files import expand_user

    report = build_report(expand_user(run_dir))
    if as_json:
        echo(report.model_dump_json(indent=2))
    else:
        print_report(report)
    if chart:
        from kvrelay.bench.pool_report_output import save_chart

        save_chart(report, expand_user(chart))
