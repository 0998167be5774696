"""The reuse benchmark's first-token times, as a plot."""

from pathlib import Path

from matplotlib.figure import Figure

from kvrelay.bench.reuse.report import Report

_LINES = {
    "cold": ("cold_s", "o-"),
    "hit from the other server": ("remote_hit_s", "s-"),
    "local hit": ("local_hit_s", "^-"),
    "copy floor": ("copy_floor_s", "k.--"),
    "one-pass prefill": ("prefill_floor_s", "kx:"),
}


def save_plot(report: Report, path: Path) -> None:
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    lengths = [row.tokens for row in report.rows]
    for label, (field, style) in _LINES.items():
        seconds = [getattr(row, field) for row in report.rows]
        if None not in seconds:
            axes.loglog(lengths, [1000 * each for each in seconds], style, label=label)
    axes.set_title(report.caption, fontsize="medium", parse_math=False)
    axes.set(xlabel="prompt tokens", ylabel="first token (ms)")
    axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=150)
