"""A plan's figures, as JSON (these classes, field for field) and as a table."""

from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Column, Table

from kvrelay.bench.tables import percent
from kvrelay.system.sizes import format_size


@dataclass(frozen=True, slots=True)
class Outcome:
    cached_tokens: int
    hit_rate: float
    prefill_saved: float
    """The share of the arithmetic. It is below the hit rate, since a prompt's head is its cheapest part."""


@dataclass(frozen=True, slots=True)
class Row:
    pool_bytes: int | None
    """None is endless."""
    shared: Outcome
    unshared: Outcome
    """Each server has an equal part of the memory to itself."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    model: str
    dtype: str
    kv_bytes_per_token: int
    trace: str
    requests: int
    prompt_tokens: int
    servers: int
    cache_tokens: int
    store: str
    rows: list[Row]

    @property
    def caption(self) -> str:
        return (
            f"{self.model} in {self.dtype}, {format_size(self.kv_bytes_per_token)} a token\n"
            f"{self.trace}: {self.requests:,} requests, {self.prompt_tokens:,} prompt tokens\n"
            f"servers {self.servers}, each caching {self.cache_tokens:,} tokens; {self.store} pool"
        )


def print_report(report: Report) -> None:
    headings = (
        f"{sharing}:\n{figure}" for sharing in ("shared", "not shared") for figure in ("hit rate", "prefill saved")
    )
    table = Table(*(Column(heading, justify="right") for heading in ("pool", *headings)), box=box.SIMPLE_HEAD)
    for row in report.rows:
        size = "endless" if row.pool_bytes is None else format_size(row.pool_bytes) if row.pool_bytes else "none"
        shares = (share for each in (row.shared, row.unshared) for share in (each.hit_rate, each.prefill_saved))
        table.add_row(size, *map(percent, shares))
    console = Console()
    console.out(report.caption, highlight=False)
    console.print(table)
