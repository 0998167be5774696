"""The capacity that a Mooncake pool had and where its pages landed, from its run records and its master."""

import json
import threading
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import httpx
from pydantic import BaseModel, ValidationError

from kvrelay.errors import ConfigError
from kvrelay.pool.stores.mooncake.ledger import HEARTBEAT_SECONDS, RECORD_PATTERN, RECORD_VERSION, Count, Record
from kvrelay.system.sizes import MIB

MASTER_SECONDS = 1.0
_MAX_RECORD_BYTES = MIB

_Place = tuple[str, str]
"""(host, role)"""


class Skipped(BaseModel, frozen=True):
    file: str
    reason: str


class Records(NamedTuple):
    sound: list[Record]
    skipped: list[Skipped]


class LiveSegment(BaseModel, frozen=True):
    """In the master's own words."""

    segment_name: str
    allocator_used_bytes: Count
    allocator_capacity_bytes: Count


class _Detail(BaseModel):
    segments: list[LiveSegment]


def read_records(run_dir: Path) -> Records:
    records = Records([], [])
    for path in sorted(run_dir.glob(RECORD_PATTERN)):
        try:
            records.sound.append(_read_record(path))
        except (OSError, ValueError, RecursionError) as error:
            records.skipped.append(Skipped(file=printable(path.name), reason=printable(_reason(error))))
    if not records.sound:
        skipped = [f"skipped {each.file}: {each.reason}" for each in records.skipped]
        raise ConfigError(
            "\n".join([f"{run_dir} holds no usable record; servers keep one if run_dir is set", *skipped])
        )
    return records


def ask_master(records: list[Record]) -> list[LiveSegment] | None:
    """None unless the master that was last heard of answers in time, and is still this job's."""
    newest = max(records, key=lambda each: (bool(each.metrics_port), bool(each.metrics_host), each.updated_at))
    if newest.metrics_port is None:
        return None
    segments: list[LiveSegment] = []
    address = (newest.metrics_host or newest.master_server_address.rpartition(":")[0], newest.metrics_port)
    # In a thread, because a timeout covers neither a name lookup nor an answer that trickles in.
    thread = threading.Thread(target=_fetch, args=(*address, segments), daemon=True)
    thread.start()
    thread.join(MASTER_SECONDS)
    ours = {record.segment_name for record in records}
    return segments if any(segment.segment_name in ours for segment in segments) else None


def printable(text: str) -> str:
    """Records are written by other machines, and must not drive the reader's terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _fetch(host: str, port: int, segments: list[LiveSegment]) -> None:
    with suppress(httpx.HTTPError, httpx.InvalidURL, ValueError):
        url = httpx.URL(scheme="http", host=host, port=port, path="/get_segments_detail")
        segments += _Detail.model_validate_json(
            httpx.get(url, timeout=MASTER_SECONDS, trust_env=False).content
        ).segments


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
