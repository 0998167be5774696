"""The figures of a benchmark under load, as bar charts."""

import textwrap
from collections.abc import Mapping
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kvrelay.bench.load.report import Report, Run
from kvrelay.bench.tables import figure_at

_CAPTION_COLUMNS = 130
_PANELS = (
    ("throughput (tokens/s)", 1, {"output": "speed.output_tokens_per_s", "the streams": "streams.tokens_per_s"}),
    ("first token (ms)", 1000, {f"p{each}": f"speed.first_token.p{each}_s" for each in (50, 90, 99)}),
    ("token gap (ms)", 1000, {f"p{each}": f"speed.token_gap.p{each}_s" for each in (50, 90, 99)}),
    ("token gap of the streams (ms)", 1000, {f"p{each}": f"streams.token_gap.p{each}_s" for each in (50, 90, 99)}),
    ("draft tokens (%)", 100, {"accepted": "drafts.acceptance", "of the output": "drafts.share_of_output"}),
    (
        "cache (%)",
        100,
        {"hit rate": "hits.rate", "ideal": "hits.ideal_rate", "hot": "hits.hot_share", "saved": "saved_share"},
    ),
)
"""Each one's title, scale, and the paths of its figures by their labels."""


def save_plot(report: Report, path: Path) -> None:
    figure = Figure(figsize=(12, 4.5), layout="constrained")
    panels = [panel for panel in _PANELS if _measured(report.runs, panel[-1])]
    for axes, (title, scale, paths) in zip(figure.subplots(1, len(panels)), panels, strict=True):
        axes.set_title(title, fontsize="medium")
        _draw_bars(axes, report.runs, scale, paths)
    caption = "\n".join(textwrap.fill(line, _CAPTION_COLUMNS) for line in report.caption.splitlines())
    figure.suptitle(caption, fontsize="medium", parse_math=False)
    legend = figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    for label in legend.get_texts():
        label.set_parse_math(False)
    figure.savefig(path, dpi=150)


def _measured(runs: list[Run], paths: Mapping[str, str]) -> dict[str, str]:
    return {label: path for label, path in paths.items() if any(figure_at(run, path) for run in runs)}


def _draw_bars(axes: Axes, runs: list[Run], scale: float, paths: Mapping[str, str]) -> None:
    shown = _measured(runs, paths)
    width = 0.8 / len(runs)
    for number, run in enumerate(runs):
        heights = [scale * (figure_at(run, path) or 0) for path in shown.values()]
        places = [place - 0.4 + width * (number + 0.5) for place in range(len(shown))]
        axes.bar_label(axes.bar(places, heights, width, label=run.label), fmt="{:,.0f}", fontsize="x-small")
    axes.set_xticks(range(len(shown)), list(shown))
