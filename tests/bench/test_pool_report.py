"""`kvrelay mooncake-pool-report`, on the records of a job that has ended."""

import json
import socket
from itertools import count

import pytest
from typer.testing import CliRunner

from kvrelay.bench.pool_report import build_report
from kvrelay.cli.main import app
from kvrelay.errors import ConfigError
from kvrelay.system.sizes import GIB


@pytest.fixture
def record(tmp_path):
    numbers = count()

    def write(host, role, gib, life=(0, 100), endpoint=None, **changes):
        number = next(numbers)
        fields = {
            "host": host,
            "pid": number,
            "role": role,
            "master_server_address": "127.0.0.1:1",
            "metrics_port": None,
            "segment_name": f"segment-{number}",
            "endpoint": endpoint or f"endpoint-{number}",
            "segment_bytes": gib * GIB,
            "started_at": life[0],
            "updated_at": life[1],
            "pages_written": {},
        }
        (tmp_path / f"record-{number}.json").write_text(json.dumps(fields | changes))

    return write


def run(run_dir, *flags):
    result = CliRunner().invoke(app, ["mooncake-pool-report", "--run-dir", str(run_dir), *map(str, flags)])
    assert result.exit_code == 0, result.exception
    return result.stdout


def test_capacity_and_pages_by_host_and_role(tmp_path, record):
    record("a", "both", 1, endpoint="a", pages_written={"a": 10, "b": 50, "unknown": 20})
    record("a", "both", 1, pages_written={"b": 20})
    record("b", "capacity", 6, endpoint="b")
    report = json.loads(run(tmp_path, "--json"))
    columns = ("host", "role", "members", "capacity_bytes", "pages_written", "pages_landed")
    assert [tuple(row[name] for name in columns) for row in report["rows"]] == [
        ("a", "both", 2, 2 * GIB, 100, 10),
        ("b", "capacity", 1, 6 * GIB, 0, 70),
    ]
    assert report["pages_landed_without_record"] == 20
    table = run(tmp_path)
    assert "not uniform, 1GiB to 6GiB" in table
    assert "Hosts that produced nothing: b (75% of capacity, 70% of pages)" in table


def test_a_restarted_server_lends_once_but_its_pages_all_count(tmp_path, record):
    record("a", "master", 8)
    record("a", "both", 2, life=(1, 40), endpoint="first", pages_written={"first": 3})
    record("a", "both", 2, life=(50, 100), endpoint="second", pages_written={"second": 4})
    record("b", "both", 2, life=(100.5, 100.5))  # it joined since the others' last heartbeat
    report = build_report(tmp_path)
    assert (report.capacity_bytes, report.members, report.ranks_are_uniform) == (12 * GIB, 3, True)
    assert report.rows[0].pages_landed == 7


def test_damaged_and_later_records_are_named_and_skipped(tmp_path, record):
    record("a", "both", 1, format_version=2)
    record("a", "both", -1)
    record("a", "both", 10**400)
    record("a", "both", 1, started_at=float("nan"))
    for name, content in {
        "cut": b'{"host": "a", "pi',
        "binary": b"\xff\x00\xfe",
        "list": b"[]",
        "deep": b"[" * 10**5,
    }.items():
        (tmp_path / f"record-{name}.json").write_bytes(content)
    (tmp_path / "record-folder.json").mkdir()
    damaged = [path.name for path in tmp_path.iterdir()]
    with pytest.raises(ConfigError, match=r"(?s)no usable record.*record-cut\.json: not JSON"):
        build_report(tmp_path)
    record("a", "both", 1)
    table = run(tmp_path)
    assert all(f"Skipped {name}: " in table for name in damaged)
    assert "format version 2" in table and "Peak capacity: 1GiB" in table


def test_record_text_stays_text(tmp_path, record):
    record("[/b]$\\x$", "both", 1)
    record("\x1b[2J", "both", 0)
    table = run(tmp_path, "--chart", tmp_path / "chart.svg")
    assert table.count("[/b]$\\x$") == table.count("\\x1b[2J") == 2
    assert "[/b]$\\x$, both (1)" in (tmp_path / "chart.svg").read_text()


def test_a_master_that_never_answers_is_left_out(tmp_path, record, monkeypatch):
    monkeypatch.setattr("kvrelay.bench.pool_report.MASTER_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        record("a", "both", 1, metrics_port=silent.getsockname()[1])
        assert "Live master: none" in run(tmp_path)
