import gzip

import pytest

from kvrelay.bench.trace_file import MAX_LINE_CHARS, TraceRow, read_trace
from kvrelay.errors import ConfigError

FIRST = '{"timestamp": 0, "input_length": 600, "output_length": 5, "hash_ids": [0, 1]}\n'
SECOND = '{"timestamp": 2.5, "input_length": 512.0, "output_length": 1, "hash_ids": [0], "more": null}\n'
ROWS = [TraceRow(0, 600, 5, (0, 1)), TraceRow(2.5, 512, 1, (0,))]
FORMS = {
    "plain": (FIRST + SECOND).encode(),
    "blank lines, and no last line break": f"\n{FIRST} \t\n{SECOND.strip()}".encode(),
    "comments": f"# from Monday\n{FIRST}// from Tuesday\n{SECOND}".encode(),
    "Windows": (FIRST + SECOND).replace("\n", "\r\n").encode("utf-8-sig"),
    "two files joined": FIRST.encode("utf-8-sig") + SECOND.encode("utf-8-sig"),
    "UTF-16": (FIRST + SECOND).encode("utf-16"),
    "gzip": gzip.compress((FIRST + SECOND).encode("utf-8-sig")),
}


def read(tmp_path, content, limit=None):
    (tmp_path / "trace").write_bytes(content)
    return read_trace(tmp_path / "trace", limit)


@pytest.mark.parametrize("form", FORMS)
def test_forms(tmp_path, form):
    assert read(tmp_path, FORMS[form]) == ROWS


def test_nothing_past_the_limit_is_read(tmp_path):
    assert read(tmp_path, f"{FIRST}broken".encode(), limit=1) == ROWS[:1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"\xff{", "malformed"),
        (b'{"timestamp": 0}', "input_length"),
        (FIRST.replace("600", "6000").encode(), "needs 12 hash_ids"),
        (FIRST.replace("[0, 1]", "[0, -1]").encode(), "hash_ids"),
        (f"[{FIRST.strip()}]".encode(), "a JSON array; `jq"),
        (b" " * (MAX_LINE_CHARS + 1), "longer than"),
    ],
    ids=["not JSON", "a field missing", "too few ids", "a negative id", "an array", "too long"],
)
def test_an_error_names_its_line(tmp_path, line, message):
    with pytest.raises(ConfigError, match=f"line 3: .*{message}"):
        read(tmp_path, FIRST.encode() + b"\n" + line)


@pytest.mark.parametrize(("content", "message"), [(b"\n", "no requests"), (FORMS["gzip"][:-12], "cannot read")])
def test_an_empty_or_cut_file(tmp_path, content, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, content)
