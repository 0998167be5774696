"""The image benchmark's figures, as JSON (these classes, field for field), a table and a plot."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Self

from matplotlib.figure import Figure
from rich.console import Console

from kvrelay.bench.client import TimedReply
from kvrelay.bench.conditions import Conditions
from kvrelay.bench.tables import Lines, count, ms, ratio, table

_LINES: Lines = {
    "first token": ("median_s", ms),
    "tokens cached": ("cached_tokens", count),
    "cold / this": ("cold_over_this", ratio),
}


@dataclass(frozen=True, slots=True)
class FirstToken:
    median_s: float
    cold_over_this: float
    cached_tokens: int
    """The least of any run."""
    runs_s: list[float]

    @classmethod
    def of(cls, replies: Sequence[TimedReply], cold: Sequence[TimedReply]) -> Self:
        runs_s, cold_s = [each.first_token_s for each in replies], median(each.first_token_s for each in cold)
        return cls(median(runs_s), cold_s / median(runs_s), min(each.cached_tokens for each in replies), runs_s)


@dataclass(frozen=True, slots=True, kw_only=True)
class Report(Conditions):
    side_pixels: int
    prompt_tokens: int
    cold: FirstToken
    local_hit: FirstToken
    remote_hit: FirstToken

    @property
    def caption(self) -> str:
        prompt = f"a picture {self.side_pixels} pixels square, in a prompt of {self.prompt_tokens:,} tokens"
        return f"{self.in_words}\n{prompt}; medians of {len(self.cold.runs_s)}"

    @property
    def columns(self) -> dict[str, FirstToken]:
        return {"cold": self.cold, "local hit": self.local_hit, "hit from the other server": self.remote_hit}


def print_report(report: Report) -> None:
    console = Console()
    console.out(report.caption, highlight=False)
    console.print(table("", report.columns, list(report.columns.values()), _LINES))


def save_plot(report: Report, path: Path) -> None:
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    bars = axes.bar(list(report.columns), [1000 * each.median_s for each in report.columns.values()])
    axes.bar_label(bars, fmt="{:,.0f}")
    axes.set_title(report.caption, fontsize="medium", parse_math=False)
    axes.set_ylabel("first token (ms)")
    figure.savefig(path, dpi=150)
