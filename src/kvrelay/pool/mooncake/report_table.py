"""A pool's report, for a terminal."""

from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.table import Table

from kvrelay.config.sizes import format_size
from kvrelay.pool.mooncake.report import Report, share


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
