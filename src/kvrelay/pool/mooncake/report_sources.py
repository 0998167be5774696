"""What a report is made from: the records in a run directory, and the master if it still answers."""

import json
import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import httpx
from pydantic import BaseModel, ValidationError

from kvrelay.config.sizes import MIB
from kvrelay.errors import ConfigError
from kvrelay.pool.mooncake.ledger import RECORD_PATTERN, RECORD_VERSION, Count, Record

MASTER_SECONDS = 1.0
_MAX_RECORD_BYTES = MIB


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
