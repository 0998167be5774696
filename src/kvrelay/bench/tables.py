"""Figures as a table, with a column for each thing measured."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from rich import box
from rich.table import Table
from rich.text import Text

Lines = Mapping[str, tuple[str, Callable[[float], str]]]
"""A line's label, with the dotted path of the figure that it shows, and how."""

count, ratio, percent = "{:,.0f}".format, "{:,.2f}x".format, "{:.1%}".format


def ms(seconds: float) -> str:
    return f"{seconds * 1000:,.{2 if seconds < 0.01 else 1}f} ms"


def figure_at(column: object, path: str) -> float | None:
    """None if it was not measured."""
    for name in path.split("."):
        column = column.get(name) if isinstance(column, Mapping) else column and getattr(column, name)
    return column if isinstance(column, int | float) else None


def table(title: str, headings: Iterable[str], columns: Sequence[object], lines: Lines) -> Table:
    """A line that no column has a figure for is left out."""
    result = Table(title, box=box.SIMPLE_HEAD)
    for heading in headings:
        result.add_column(Text(heading), justify="right", overflow="fold")
    for label, (path, show) in lines.items():
        values = [figure_at(column, path) for column in columns]
        if any(value is not None for value in values):
            result.add_row(label, *("-" if value is None else show(value) for value in values))
    return result
