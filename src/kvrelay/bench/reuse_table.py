"""The reuse benchmark's figures, as tables."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from kvrelay.bench.reuse_report import Report

_Lines = Mapping[str, tuple[str, Callable[[float], str]]]
"""A line's label, with the field that it shows and how."""


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:,.{2 if seconds < 0.01 else 1}f} ms"


_count, _ratio = "{:,}".format, "{:,.2f}x".format
_FIRST_TOKEN: _Lines = {
    "cold": ("cold_s", _ms),
    "local hit": ("local_hit_s", _ms),
    "hit from the other server": ("remote_hit_s", _ms),
    "copy floor": ("copy_floor_s", _ms),
    "one-pass prefill": ("prefill_floor_s", _ms),
    "tokens cached, local": ("local_cached_tokens", _count),
    "tokens cached, other server": ("remote_cached_tokens", _count),
    "cold / other server": ("cold_over_remote_hit", _ratio),
    "other server / copy floor": ("remote_hit_over_copy_floor", _ratio),
    "cold / one-pass prefill": ("cold_over_prefill_floor", _ratio),
}
_DECODE: _Lines = {
    "a token": ("token_s", _ms),
    "memory floor": ("memory_floor_s", _ms),
    "a token / memory floor": ("token_over_memory_floor", _ratio),
}


def print_report(report: Report) -> None:
    console = Console()
    console.out(report.caption, highlight=False)
    lengths, contexts = (row.tokens for row in report.rows), (each.context_tokens for each in report.decode)
    console.print(_table("First token, by prompt length", lengths, report.rows, _FIRST_TOKEN))
    console.print(_table("Decode at batch 1, by context", contexts, report.decode, _DECODE))


def _table(title: str, headings: Iterable[int], columns: Sequence[object], lines: _Lines) -> Table:
    table = Table(title, box=box.SIMPLE_HEAD)
    for heading in headings:
        table.add_column(_count(heading), justify="right", overflow="fold")
    for label, (field, show) in lines.items():
        values = [getattr(column, field) for column in columns]
        if None not in values:
            table.add_row(label, *map(show, values))
    return table
