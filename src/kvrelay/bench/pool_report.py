"""The capacity that a Mooncake pool had and where its pages landed, from its run records and its master."""

import json
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel, ValidationError
from rich import box
from rich.console import Console
from rich.table import Table

from kvrelay.errors import ConfigError
from kvrelay.pool.stores.base import StoreError
from kvrelay.pool.stores.mooncake.ledger import HEARTBEAT_SECONDS, RECORD_PATTERN, RECORD_VERSION, Record
from kvrelay.pool.stores.mooncake.master_http import LiveSegment, MasterHttp
from kvrelay.system.sizes import MIB, format_size

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MASTER_SECONDS = 1.0
_MAX_RECORD_BYTES = MIB
_PRODUCER, _IDLE = "tab:blue", "tab:orange"
_MAX_INCHES = 100
_MAX_HOST_CHARACTERS = 32

_Place = tuple[str, str]
"""(host, role)"""


class Skipped(BaseModel, frozen=True):
    file: str
    reason: str


def read_records(run_dir: Path) -> tuple[list[Record], list[Skipped]]:
    records, skipped = [], []
    for path in sorted(run_dir.glob(RECORD_PATTERN)):
        try:
            records.append(_read_record(path))
        except (OSError, ValueError, RecursionError) as error:
            skipped.append(Skipped(file=printable(path.name), reason=printable(_reason(error))))
    if not records:
        reasons = "".join(f"\nskipped {each.file}: {each.reason}" for each in skipped)
        raise ConfigError(f"{run_dir} holds no usable record; servers keep one if run_dir is set{reasons}")
    return records, skipped


def ask_master(records: list[Record]) -> list[LiveSegment] | None:
    """None unless the master that was last heard of answers in time, and is still this job's."""
    newest = max(records, key=lambda each: (bool(each.metrics_port), bool(each.metrics_host), each.updated_at))
    if newest.metrics_port is None:
        return None
    segments: list[LiveSegment] = []
    master = MasterHttp(newest.master_server_address, newest.metrics_host, newest.metrics_port, MASTER_SECONDS)
    # In a thread, because a timeout covers neither a name lookup nor an answer that trickles in.
    thread = threading.Thread(target=_fetch, args=(master, segments), daemon=True)
    thread.start()
    thread.join(MASTER_SECONDS)
    ours = {record.segment_name for record in records}
    return segments if any(segment.segment_name in ours for segment in segments) else None


def printable(text: str) -> str:
    """Records are written by other machines, and must not drive the reader's terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _fetch(master: MasterHttp, segments: list[LiveSegment]) -> None:
    with suppress(StoreError):
        segments += master.list_segments()


def _read_record(path: Path) -> Record:
    if not path.is_file() or path.stat().st_size > _MAX_RECORD_BYTES:
        raise ValueError("not a file of a record's size")
    raw = path.read_bytes()
    data = json.loads(raw)
    if isinstance(data, dict) and (version := data.get("format_version", RECORD_VERSION)) != RECORD_VERSION:
        raise ValueError(f"format version {version!r:.20}; this kvrelay reads version {RECORD_VERSION}")
    return Record.model_validate_json(raw)


def _reason(error: Exception) -> str:
    if isinstance(error, ValidationError):
        fault = error.errors()[0]
        return f"{'.'.join(map(str, fault['loc'])) or 'the record':.60}: {fault['msg']}"
    if isinstance(error, json.JSONDecodeError | UnicodeError | RecursionError):
        return "not JSON"
    return str(error.strerror if isinstance(error, OSError) else error)


class Row(BaseModel, frozen=True):
    """The members of one role on one host. Capacity is at the pool's peak; pages are over the whole run."""

    host: str
    role: str
    members: int
    capacity_bytes: int
    pages_written: int
    pages_landed: int
    used_bytes: int | None
    """Now, by the live master."""


class Live(BaseModel, frozen=True):
    capacity_bytes: int
    used_bytes: int
    segments_without_record: int


class Report(BaseModel, frozen=True):
    format_version: int = 1
    capacity_bytes: int
    members: int
    records: int
    ranks_are_uniform: bool
    rank_segment_bytes: list[int]
    """The different amounts that servers lent. The master is not a rank."""
    rows: list[Row]
    pages_landed: int
    pages_landed_without_record: int
    hosts_that_produced_nothing: list[str]
    their_share_of_capacity: float
    their_share_of_pages: float
    live: Live | None
    skipped: list[Skipped]

    @property
    def their_shares(self) -> str:
        return f"{self.their_share_of_capacity:.0%} of capacity, {self.their_share_of_pages:.0%} of pages"


def build_report(run_dir: Path) -> Report:
    records, skipped = read_records(run_dir)
    peak, segments = _alive_at_peak(records), ask_master(records)
    rows = _rows(records, peak, segments)
    capacity, pages = sum(row.capacity_bytes for row in rows), sum(row.pages_written for row in rows)
    sizes = sorted({record.segment_bytes for record in peak if record.role != "master"})
    producers = {row.host for row in rows if row.pages_written}
    idle = [row for row in rows if row.host not in producers]
    return Report(
        capacity_bytes=capacity,
        members=len(peak),
        records=len(records),
        ranks_are_uniform=len(sizes) <= 1,
        rank_segment_bytes=sizes,
        rows=rows,
        pages_landed=pages,
        pages_landed_without_record=pages - sum(row.pages_landed for row in rows),
        hosts_that_produced_nothing=sorted({row.host for row in idle}),
        their_share_of_capacity=share(sum(row.capacity_bytes for row in idle), capacity),
        their_share_of_pages=share(sum(row.pages_landed for row in idle), pages),
        live=_live(records, segments) if segments else None,
        skipped=skipped,
    )


def share(part: int, whole: int) -> float:
    return part / whole if whole else 0.0


def _alive_at_peak(records: list[Record]) -> list[Record]:
    """A restarted server leaves a second record, but never lent twice. Capacity only rises when a member starts."""
    moments = sorted({record.started_at for record in records}, reverse=True)
    casts = ([record for record in records if _is_alive(record, moment)] for moment in moments)
    return max(casts, key=lambda alive: (sum(record.segment_bytes for record in alive), len(alive)))


def _is_alive(record: Record, moment: float) -> bool:
    # One that did not say goodbye may have lived until its next heartbeat was due.
    end = record.updated_at + (0 if record.stopped else HEARTBEAT_SECONDS)
    return record.started_at <= moment <= max(record.started_at, end)


def _rows(records: list[Record], peak: list[Record], segments: list[LiveSegment] | None) -> list[Row]:
    owners = {record.endpoint: _place(record) for record in records if record.endpoint}
    used = {segment.segment_name: segment.allocator_used_bytes for segment in segments or ()}
    by_place: defaultdict[_Place, list[Record]] = defaultdict(list)
    landed: Counter[_Place | None] = Counter()
    for record in records:
        by_place[_place(record)].append(record)
        for endpoint, pages in record.pages_written.items():
            landed[owners.get(endpoint)] += pages
    members, capacity = Counter(map(_place, peak)), Counter[_Place]()
    for record in peak:
        capacity[_place(record)] += record.segment_bytes
    return [
        Row(
            host=place[0],
            role=place[1],
            members=members[place],
            capacity_bytes=capacity[place],
            pages_written=sum(sum(record.pages_written.values()) for record in own),
            pages_landed=landed[place],
            used_bytes=sum(used.get(name, 0) for name in {record.segment_name for record in own}) if segments else None,
        )
        for place, own in sorted(by_place.items())
    ]


def _place(record: Record) -> _Place:
    return printable(record.host), record.role


def _live(records: list[Record], segments: list[LiveSegment]) -> Live:
    recorded = {record.segment_name for record in records}
    return Live(
        capacity_bytes=sum(segment.allocator_capacity_bytes for segment in segments),
        used_bytes=sum(segment.allocator_used_bytes for segment in segments),
        segments_without_record=sum(segment.segment_name not in recorded for segment in segments),
    )


def print_report(report: Report) -> None:
    console = Console(markup=False, emoji=False, highlight=False)  # a host's name is text, whatever it looks like
    console.print(_table(report))
    for line in _findings(report):
        console.out(line)


def _table(report: Report) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("host", overflow="fold")
    table.add_column("role", no_wrap=True)
    headings = ["members", "capacity", "share", "pages\nwritten", "pages\nlanded", "share"]
    for heading in [*headings, "used\nnow"] if report.live else headings:
        table.add_column(heading, justify="right", no_wrap=True)
    for row in report.rows:
        table.add_row(
            row.host,
            row.role,
            str(row.members),
            format_size(row.capacity_bytes),
            f"{share(row.capacity_bytes, report.capacity_bytes):.0%}",
            f"{row.pages_written:,}",
            f"{row.pages_landed:,}",
            f"{share(row.pages_landed, report.pages_landed):.0%}",
            *([] if row.used_bytes is None else [format_size(row.used_bytes)]),
        )
    return table


def _findings(report: Report) -> Iterator[str]:
    yield f"Peak capacity: {format_size(report.capacity_bytes)} (members: {report.members}, records: {report.records})"
    if sizes := report.rank_segment_bytes:
        least, most = format_size(sizes[0]), format_size(sizes[-1])
        yield f"Ranks: uniform, {least} each" if report.ranks_are_uniform else f"Ranks: not uniform, {least} to {most}"
    if hosts := report.hosts_that_produced_nothing:
        yield f"Hosts that produced nothing: {', '.join(hosts)} ({report.their_shares})"
    else:
        yield "Hosts that produced nothing: none"
    if report.pages_landed_without_record:
        yield f"Pages in segments that left no record: {report.pages_landed_without_record:,}"
    if live := report.live:
        strangers = (
            f" (segments with no record: {live.segments_without_record})" if live.segments_without_record else ""
        )
        yield f"Live master: {format_size(live.used_bytes)} of {format_size(live.capacity_bytes)} in use{strangers}"
    else:
        yield "Live master: none"
    for skipped in report.skipped:
        yield f"Skipped {skipped.file}: {skipped.reason}"


def save_chart(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure  # it takes a second to import

    rows = report.rows
    figure = Figure(figsize=(10, min(_MAX_INCHES, 1.5 + 0.35 * len(rows))), layout="constrained")
    capacity, pages = figure.subplots(1, 2, sharey=True)
    colours = [_IDLE if row.host in report.hosts_that_produced_nothing else _PRODUCER for row in rows]
    _bars(capacity, "Peak capacity", [row.capacity_bytes for row in rows], report.capacity_bytes, format_size, colours)
    _bars(pages, "Pages landed", [row.pages_landed for row in rows], report.pages_landed, "{:,}".format, colours)
    labels = [f"{row.host[:_MAX_HOST_CHARACTERS]}, {row.role} ({row.members})" for row in rows]
    capacity.set_yticks(range(len(rows)), labels, parse_math=False)
    capacity.set_ylim(len(rows) - 0.5, -0.5)
    capacity.set_ylabel("host, role (members)")
    if report.hosts_that_produced_nothing:
        figure.supxlabel(f"Orange: hosts that produced nothing ({report.their_shares})", fontsize="medium")
    try:
        figure.savefig(path, dpi=150, format=path.suffix[1:] or "png")
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot write the chart {path}: {error}") from None


def _bars(
    axes: "Axes", title: str, values: list[int], total: int, show: Callable[[int], str], colours: list[str]
) -> None:
    shares = [share(value, total) for value in values]
    bars = axes.barh(range(len(values)), shares, color=colours)
    axes.bar_label(bars, [show(value) for value in values], padding=3)
    axes.set(title=f"{title}: {show(total)}", xlim=(0, 1.2 * max(shares) or 1))
    axes.xaxis.set_major_formatter("{x:.0%}")
    axes.spines[["top", "right"]].set_visible(False)
