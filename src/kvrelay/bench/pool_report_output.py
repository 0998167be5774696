"""A pool's report, as a table and as a chart."""

from collections.abc import Callable, Iterator
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.table import Table

from kvrelay.bench.pool_report import Report, share
from kvrelay.errors import ConfigError
from kvrelay.system.sizes import format_size

_PRODUCER, _IDLE = "tab:blue", "tab:orange"
_MAX_INCHES = 100
_MAX_HOST_CHARACTERS = 32


def print_report(report: Report) -> None:
    console = Console(markup=False, emoji=False, highlight=False)  # a host's name is text, whatever it looks like
    console.print(_table(report))
    for line in _findings(report):
        console.out(line)


def _table(report: Report) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("host", overflow="fold")
    table.add_column("role", no_wrap=True)
    headings = ["members", "capacity", "share", "pages\nwritten", "pages\nlanded", "share"]
    for heading in [*headings, "used\nnow"] if report.live else headings:
        table.add_column(heading, justify="right", no_wrap=True)
    for row in report.rows:
        table.add_row(
            row.host,
            row.role,
            str(row.members),
            format_size(row.capacity_bytes),
            f"{share(row.capacity_bytes, report.capacity_bytes):.0%}",
            f"{row.pages_written:,}",
            f"{row.pages_landed:,}",
            f"{share(row.pages_landed, report.pages_landed):.0%}",
            *([] if row.used_bytes is None else [format_size(row.used_bytes)]),
        )
    return table


def _findings(report: Report) -> Iterator[str]:
    yield f"Peak capacity: {format_size(report.capacity_bytes)} (members: {report.members}, records: {report.records})"
    if sizes := report.rank_segment_bytes:
        least, most = format_size(sizes[0]), format_size(sizes[-1])
        yield f"Ranks: uniform, {least} each" if report.ranks_are_uniform else f"Ranks: not uniform, {least} to {most}"
    if hosts := report.hosts_that_produced_nothing:
        shares = f"{report.their_share_of_capacity:.0%} of capacity, {report.their_share_of_pages:.0%} of pages"
        yield f"Hosts that produced nothing: {', '.join(hosts)} ({shares})"
    else:
        yield "Hosts that produced nothing: none"
    if report.pages_landed_without_record:
        yield f"Pages in segments that left no record: {report.pages_landed_without_record:,}"
    if live := report.live:
        strangers = (
            f" (segments with no record: {live.segments_without_record})" if live.segments_without_record else ""
        )
        yield f"Live master: {format_size(live.used_bytes)} of {format_size(live.capacity_bytes)} in use{strangers}"
    else:
        yield "Live master: none"
    for skipped in report.skipped:
        yield f"Skipped {skipped.file}: {skipped.reason}"


def save_chart(report: Report, path: Path) -> None:
    rows = report.rows
    figure = Figure(figsize=(10, min(_MAX_INCHES, 1.5 + 0.35 * len(rows))), layout="constrained")
    capacity, pages = figure.subplots(1, 2, sharey=True)
    colours = [_IDLE if row.host in report.hosts_that_produced_nothing else _PRODUCER for row in rows]
    _bars(capacity, "Peak capacity", [row.capacity_bytes for row in rows], report.capacity_bytes, format_size, colours)
    _bars(pages, "Pages landed", [row.pages_landed for row in rows], report.pages_landed, "{:,}".format, colours)
    labels = [f"{row.host[:_MAX_HOST_CHARACTERS]}, {row.role} ({row.members})" for row in rows]
    capacity.set_yticks(range(len(rows)), labels, parse_math=False)
    capacity.set_ylim(len(rows) - 0.5, -0.5)
    capacity.set_ylabel("host, role (members)")
    if report.hosts_that_produced_nothing:
        shares = f"{report.their_share_of_capacity:.0%} of capacity, {report.their_share_of_pages:.0%} of pages"
        figure.supxlabel(f"Orange: hosts that produced nothing ({shares})", fontsize="medium")
    try:
        figure.savefig(path, dpi=150, format=path.suffix[1:] or "png")
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot write the chart {path}: {error}") from None


def _bars(
    axes: Axes, title: str, values: list[int], total: int, show: Callable[[int], str], colours: list[str]
) -> None:
    shares = [share(value, total) for value in values]
    bars = axes.barh(range(len(values)), shares, color=colours)
    axes.bar_label(bars, [show(value) for value in values], padding=3)
    axes.set(title=f"{title}: {show(total)}", xlim=(0, 1.2 * max(shares) or 1))
    axes.xaxis.set_major_formatter("{x:.0%}")
    axes.spines[["top", "right"]].set_visible(False)
