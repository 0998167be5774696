"""A progress bar on a terminal, and plain lines anywhere else."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

_PLAIN_LINES_A_STEP = 4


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
    console = Console(stderr=True)
    columns = SpinnerColumn(), BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    # Drawing holds up the threads that time tokens, so it is done seldom.
    with Progress(
        *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
    ) as bar:
        yield Steps(bar, num_steps)
