"""A plan's figures against the pool's size, as a plot."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kvrelay.bench.plan.report import Report
from kvrelay.system.sizes import format_size


def save_plot(report: Report, path: Path) -> None:
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    for axes, field in zip(figure.subplots(1, 2, sharey=True), ("hit_rate", "prefill_saved"), strict=True):
        _draw(axes, report, field)
    figure.axes[0].set_ylim(bottom=0)
    figure.axes[0].legend()
    figure.suptitle(report.caption, fontsize="medium", parse_math=False)
    figure.savefig(path, dpi=150)


def _draw(axes: Axes, report: Report, field: str) -> None:
    none, *rows, endless = report.rows
    sizes = [row.pool_bytes or 0 for row in rows]
    axes.set_xscale("log", base=2)
    axes.plot(sizes, [100 * getattr(row.shared, field) for row in rows], "o-", label="shared")
    axes.plot(sizes, [100 * getattr(row.unshared, field) for row in rows], "s-", label="not shared")
    axes.axhline(100 * getattr(endless.shared, field), color="black", linestyle="--", label="endless, shared")
    axes.axhline(100 * getattr(none.shared, field), color="black", linestyle=":", label="no pool")
    axes.set_xticks(sizes, map(format_size, sizes), fontsize="small")
    axes.set(xlabel="pool size", ylabel=f"{field.replace('_', ' ')} (%)")
    axes.grid(alpha=0.3)
