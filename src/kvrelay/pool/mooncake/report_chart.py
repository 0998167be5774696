"""A pool's report, as a chart."""

from collections.abc import Callable
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kvrelay.config.sizes import format_size
from kvrelay.errors import ConfigError
from kvrelay.pool.mooncake.report import Report, share

_PRODUCER, _IDLE = "tab:blue", "tab:orange"
_MAX_INCHES = 100
_MAX_HOST_CHARACTERS = 32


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
