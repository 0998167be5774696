"""What a benchmark shows: its progress, and then its report as tables, JSON and a plot."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import msgspec
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from kvrelay.errors import KvRelayError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PLAIN_LINES_A_STEP = 4

Lines = Mapping[str, tuple[str, Callable[[float], str]]]
"""A line's label, with the dotted path of the figure that it shows, and how."""

count, ratio, percent = "{:,.0f}".format, "{:,.2f}x".format, "{:.1%}".format


class Steps:
    def __init__(self, bar: Progress, num_steps: int) -> None:
        self._bar, self._num_steps = bar, num_steps
        self._task = bar.add_task("", total=num_steps)
        self._begun, self._description = 0, ""

    def begin(self, description: str) -> None:
        self._begun, self._description = self._begun + 1, description
        self._show(0, description, worth_a_line=True)

    def count(self, done: int, total: int) -> None:
        """How far the current step has come."""
        worth_a_line = done * _PLAIN_LINES_A_STEP % total < _PLAIN_LINES_A_STEP and done < total
        self._show(done / total, f"{self._description}: {done:,} of {total:,}", worth_a_line=worth_a_line)

    def _show(self, share: float, text: str, *, worth_a_line: bool) -> None:
        self._bar.update(self._task, completed=self._begun - 1 + share, description=text)
        if worth_a_line and self._bar.disable:
            self._bar.console.out(f"[{self._begun}/{self._num_steps}] {text}", highlight=False)


@contextmanager
def progress(num_steps: int) -> Iterator[Steps]:
    """A bar on a terminal, and plain lines anywhere else."""
    console = Console(stderr=True)
    columns = SpinnerColumn(), BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    # Drawing holds up the threads that time tokens, so it is done seldom.
    with Progress(
        *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
    ) as bar:
        yield Steps(bar, num_steps)


def ms(seconds: float) -> str:
    return f"{seconds * 1000:,.{2 if seconds < 0.01 else 1}f} ms"


def figure_at(column: object, path: str) -> float | None:
    """None if it was not measured."""
    for name in path.split("."):
        column = column.get(name) if isinstance(column, Mapping) else column and getattr(column, name)
    return column if isinstance(column, int | float) else None


def table(title: str, headings: Iterable[str], columns: Sequence[object], lines: Lines) -> Table:
    """It has a column for each thing measured. A line that no column has a figure for is left out."""
    result = Table(title, box=box.SIMPLE_HEAD)
    for heading in headings:
        result.add_column(Text(heading), justify="right", overflow="fold")
    for label, (path, show) in lines.items():
        values = [figure_at(column, path) for column in columns]
        if any(value is not None for value in values):
            result.add_row(label, *("-" if value is None else show(value) for value in values))
    return result


@contextmanager
def plot(path: Path, width_inches: float) -> Iterator["Figure"]:
    """A figure to draw on, which is then saved."""
    from matplotlib.figure import Figure  # it takes a second to import

    figure = Figure(figsize=(width_inches, 4.5), layout="constrained")
    yield figure
    figure.savefig(path, dpi=150)


class AnyReport(Protocol):
    """A dataclass, whose JSON is its fields."""

    @property
    def caption(self) -> str: ...

    def tables(self) -> list[Table]: ...

    def save_plot(self, path: Path) -> None: ...


def show(report: AnyReport, json_file: Path | None, plot_file: Path | None) -> None:
    console = Console()
    console.out(report.caption, highlight=False)
    console.print(*report.tables())
    try:
        if json_file:
            json_file.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
        if plot_file:
            report.save_plot(plot_file)
    except OSError as error:
        raise KvRelayError(f"cannot write {error.filename}: {error.strerror}") from None
