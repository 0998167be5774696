"""A progress bar on a terminal, and plain lines anywhere else."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

BeginStep = Callable[[str], None]


@contextmanager
def progress(num_steps: int) -> Iterator[BeginStep]:
    """Gives a function to call, with a description, as each step begins."""
    console = Console(stderr=True)
    columns = SpinnerColumn(), BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=num_steps)
        numbers = iter(range(num_steps))

        def begin_step(description: str) -> None:
            done = next(numbers)
            bar.update(task, completed=done, description=description)
            if not console.is_terminal:
                console.out(f"[{done + 1}/{num_steps}] {description}", highlight=False)

        yield begin_step
