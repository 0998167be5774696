"""The report of a benchmark under load, with its table and its bar charts."""

import textwrap
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.table import Table

from kvrelay.bench.load.figures import DecodeStep, Drafts, Hits, Speed, StreamGaps
from kvrelay.bench.output import Lines, count, figure_at, ms, percent, plot, ratio, table
from kvrelay.bench.target import Conditions

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def _spread(label: str, path: str, *percentiles: int) -> Lines:
    return {f"{label}, p{each}": (f"{path}.p{each}_s", ms) for each in percentiles}


_LINES: Lines = {
    "cache of a server, tokens": ("cache_tokens", count),
    "requests": ("speed.requests", count),
    "time": ("speed.seconds", "{:,.1f} s".format),
    "requests/s": ("speed.requests_per_s", "{:,.2f}".format),
    "prompt tokens/s": ("speed.prompt_tokens_per_s", count),
    "output tokens/s": ("speed.output_tokens_per_s", count),
    "throughput / first column": ("throughput_over_first", "{:,.3f}x".format),
    **_spread("first token", "speed.first_token", 50, 90, 99),
    **_spread("first token of a follow-up", "speed.follow_up_first_token", 50, 99),
    **_spread("token gap", "speed.token_gap", 50, 90, 99),
    **_spread("token gap of the streams", "streams.token_gap", 50, 90, 99),
    "token gap of the streams, worst": ("streams.worst_gap_s", ms),
    "tokens/s of the streams": ("streams.tokens_per_s", count),
    "prompt tokens computed again": ("computed_again_share", percent),
    "draft tokens accepted": ("drafts.acceptance", percent),
    "output that came from drafts": ("drafts.share_of_output", percent),
    **_spread("sent late", "speed.sent_late", 99),
    "hit rate": ("hits.rate", percent),
    **{f"  from {name}": (f"hits.rate_by_source.{name}", percent) for name in ("device", "host", "disk", "pool")},
    "ideal hit rate": ("hits.ideal_rate", percent),
    "hit rate / ideal": ("hits.rate_over_ideal", percent),
    "follow-ups that were hot": ("hits.hot_share", percent),
    "preemptions": ("counters.preemptions_total", count),
    "computed pages saved": ("saved_share", percent),
    "snapshot bytes / attention bytes": ("snapshot_bytes_over_attention", ratio),
    "pages shed": ("counters.pool_pages_shed_total", count),
    "pages that the pool refused": ("counters.pool_save_failures_total", count),
    "saves ended after": ("drain_s", ms),
    "decode step": ("decode.step_s", ms),
    "  mean": ("decode.mean_step_s", ms),
    "  at batch": ("decode.batch", count),
    "  with context": ("decode.context_tokens", count),
    "  experts touched in a layer": ("decode.experts_touched", "{:.1f}".format),
    "memory floor": ("decode.memory_floor_s", ms),
    "decode step / memory floor": ("decode.step_over_memory_floor", ratio),
}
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


@dataclass(frozen=True, slots=True, kw_only=True)
class Run:
    """The workload, once, on one set of servers."""

    label: str
    cache_tokens: int | None
    """The smallest that a server ended up with, which on a crowded device is less than was asked for."""
    speed: Speed
    hits: Hits
    saved_share: float | None = None
    """Of the whole pages computed, those that reached the pool."""
    snapshot_bytes_over_attention: float | None = None
    """Of what a hybrid model's run left in the pool."""
    drain_s: float | None
    """From the last token until no save was pending."""
    counters: dict[str, float]
    """What the run added to the servers' counters."""
    decode: DecodeStep | None = None
    drafts: Drafts | None = None
    streams: StreamGaps | None = None
    computed_again_share: float | None = None
    """Of the prompt tokens that the context server computed, those that the generation server computed too."""
    throughput_over_first: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Report(Conditions):
    workload: dict[str, Any]
    runs: list[Run]

    @property
    def caption(self) -> str:
        given = (f"{name.replace('_', ' ')} {value}" for name, value in self.workload.items() if value is not None)
        return f"{self.in_words}\n{', '.join(given)}"

    def tables(self) -> list[Table]:
        return [table("", (run.label for run in self.runs), self.runs, _LINES)]

    def save_plot(self, path: Path) -> None:
        panels = [panel for panel in _PANELS if _measured(self.runs, panel[-1])]
        with plot(path, width_inches=12) as figure:
            for axes, (title, scale, paths) in zip(figure.subplots(1, len(panels)), panels, strict=True):
                axes.set_title(title, fontsize="medium")
                _draw_bars(axes, self.runs, scale, paths)
            caption = "\n".join(textwrap.fill(line, _CAPTION_COLUMNS) for line in self.caption.splitlines())
            figure.suptitle(caption, fontsize="medium", parse_math=False)
            legend = figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
            for label in legend.get_texts():
                label.set_parse_math(False)


def compare(conditions: Conditions, workload: dict[str, Any], runs: list[Run]) -> Report:
    """Sets each run's throughput against the first's."""
    first, *others = runs
    base = first.speed.output_tokens_per_s
    others = [replace(run, throughput_over_first=run.speed.output_tokens_per_s / base) for run in others]
    return Report(**asdict(conditions), workload=workload, runs=[first, *others])


def _measured(runs: list[Run], paths: Mapping[str, str]) -> dict[str, str]:
    return {label: path for label, path in paths.items() if any(figure_at(run, path) for run in runs)}


def _draw_bars(axes: "Axes", runs: list[Run], scale: float, paths: Mapping[str, str]) -> None:
    shown = _measured(runs, paths)
    width = 0.8 / len(runs)
    for number, run in enumerate(runs):
        heights = [scale * (figure_at(run, path) or 0) for path in shown.values()]
        places = [place - 0.4 + width * (number + 0.5) for place in range(len(shown))]
        axes.bar_label(axes.bar(places, heights, width, label=run.label), fmt="{:,.0f}", fontsize="x-small")
    axes.set_xticks(range(len(shown)), list(shown))
