"""Reads a trace in Mooncake's format: a JSON object on each line, plain or gzipped."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Annotated

import msgspec

from kvrelay.core.layout import ceil_div
from kvrelay.errors import ConfigError
from kvrelay.system.files import expand_user

TOKENS_PER_ID = 512
MAX_LINE_CHARS = 1 << 20
_GZIP_MAGIC = b"\x1f\x8b"


class TraceRow(msgspec.Struct, frozen=True):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e15)]
    """In milliseconds."""
    input_length: Annotated[int, msgspec.Meta(ge=1)]
    output_length: Annotated[int, msgspec.Meta(ge=0)]
    hash_ids: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
    """One for each 512 tokens of input, the last of which may be partial. Equal ids mean an equal prefix."""

    def __post_init__(self) -> None:
        if len(self.hash_ids) != (expected := ceil_div(self.input_length, TOKENS_PER_ID)):
            raise ValueError(
                f"an input_length of {self.input_length} needs {expected} hash_ids, "
                f"one for each {TOKENS_PER_ID} tokens, not {len(self.hash_ids)}"
            )


@dataclass(frozen=True, slots=True, kw_only=True)
class Excerpt:
    """How much of a trace is taken, and at what scale."""

    limit: int | None
    tokens_per_id: int
    max_output_tokens: int | None

    def input_tokens(self, row: TraceRow) -> int:
        return ceil_div(row.input_length * self.tokens_per_id, TOKENS_PER_ID)

    def output_tokens(self, row: TraceRow) -> int:
        return max(1, min(row.output_length, self.max_output_tokens or row.output_length))


def read_trace(path: Path, limit: int | None = None) -> list[TraceRow]:
    """The first `limit` requests. Later lines are not read."""
    try:
        with expand_user(path).open("rb") as file, closing(_as_text(file)) as text:
            rows = list(islice(_rows(text, path), limit))
    except (OSError, EOFError, zlib.error) as error:
        raise ConfigError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if not rows:
        raise ConfigError(f"{path} holds no requests")
    return rows


def _as_text(file: io.BufferedReader) -> io.TextIOWrapper:
    """Goes by the content and not the name, which a download or a pipe may have lost."""
    raw = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
    # A bad byte is replaced, so that it is the line's parser that complains, with the line's number.
    return io.TextIOWrapper(raw, encoding=json.detect_encoding(raw.peek(4)), errors="replace")


def _rows(text: io.TextIOWrapper, path: Path) -> Iterator[TraceRow]:
    decoder = msgspec.json.Decoder(TraceRow, strict=False)  # some exporters write 512 as 512.0 or "512"
    for number in count(1):
        if not (line := text.readline(MAX_LINE_CHARS + 1)):
            return
        if len(line) > MAX_LINE_CHARS:
            raise ConfigError(f"{path}, line {number}: longer than {MAX_LINE_CHARS:,} characters")
        line = line.lstrip("\ufeff").strip()  # files that were joined have a byte-order mark in the middle
        if line.startswith("["):
            raise ConfigError(f"{path}, line {number}: a JSON array; `jq -c '.[]'` puts each request on its own line")
        if line and not line.startswith(("#", "//")):
            try:
                yield decoder.decode(line)
            except (msgspec.DecodeError, RecursionError) as error:
                raise ConfigError(f"{path}, line {number}: {error}") from None
