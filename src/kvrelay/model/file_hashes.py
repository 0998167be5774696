"""Hashes the content of a checkpoint's files, on several threads and a piece at a time."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import torch

from kvrelay.core.hashing import digest
from kvrelay.errors import ConfigError
from kvrelay.system.sizes import MIB

_PIECE_BYTES = 4 * MIB
_RUN_BYTES = 256 * MIB
"""A file that is not safetensors is hashed in runs of this size, so that one large file uses every thread."""
_MAX_THREADS = 32
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Span(NamedTuple):
    """A tensor, or any other run of bytes in a file."""

    name: str
    path: Path
    start: int
    size: int
    dtype: str = "U8"
    """As safetensors names it."""
    shape: tuple[int, ...] = ()

    @property
    def is_float(self) -> bool:
        return self.dtype in _FLOATS


def tensor_digest(name: str, shape: Iterable[int], dtype: object, content: bytes) -> bytes:
    return digest(name=name, shape=str(tuple(shape)), dtype=str(dtype), content=content)


def spans_of(path: Path) -> list[Span]:
    """Tensors do not carry their file's name, so that how a checkpoint is sharded has no say."""
    try:
        size = path.stat().st_size
        if path.suffix == ".safetensors":
            return _read_header(path, size)
    except (OSError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    return [Span(f"{path.name}@{at}", path, at, min(_RUN_BYTES, size - at)) for at in range(0, size, _RUN_BYTES)]


def hash_spans(spans: Sequence[Span], dtype: torch.dtype | None = None) -> dict[Span, bytes]:
    """The SHA-256 of each one's bytes: as they are stored, or as they will be once cast to `dtype`."""
    largest_first = sorted(spans, key=lambda span: -span.size)
    with ThreadPoolExecutor(min(_MAX_THREADS, len(os.sched_getaffinity(0)))) as threads:
        return dict(zip(largest_first, threads.map(lambda span: _hash(span, dtype), largest_first), strict=True))


def stored_digest(paths: Iterable[Path]) -> bytes:
    """Of all that these files hold, as it is stored."""
    contents = hash_spans([span for path in paths for span in spans_of(path)])
    each = (tensor_digest(span.name, span.shape, span.dtype, content) for span, content in contents.items())
    return digest(stored=b"".join(sorted(each)))


def _read_header(path: Path, file_bytes: int) -> list[Span]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > min(_MAX_HEADER_BYTES, file_bytes - 8):
            raise ValueError("it is not a safetensors file")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    spans = []
    for name, entry in header.items():
        first, end = entry["data_offsets"]
        span = Span(name, path, 8 + length + first, end - first, entry["dtype"], tuple(entry["shape"]))
        fits_shape = not span.is_float or span.size == math.prod(span.shape) * _FLOATS[span.dtype].itemsize
        if not (0 <= first <= end <= file_bytes - 8 - length and fits_shape):
            raise ValueError(f"tensor {name} is cut short")
        spans.append(span)
    return spans


def _hash(span: Span, dtype: torch.dtype | None) -> bytes:
    content = sha256()
    for piece in _pieces(span):
        if dtype is None or dtype == _FLOATS[span.dtype]:
            content.update(piece)
        else:
            content.update(torch.frombuffer(piece, dtype=_FLOATS[span.dtype]).to(dtype).view(torch.uint8).numpy().data)
    return content.digest()


def _pieces(span: Span) -> Iterator[memoryview]:
    """Read, not mapped: a mapping counts as this process's memory, and ends the process if the file shrinks."""
    buffer = memoryview(bytearray(min(_PIECE_BYTES, span.size)))
    try:
        with span.path.open("rb") as file:
            file.seek(span.start)
            for done in range(0, span.size, _PIECE_BYTES):
                piece = buffer[: span.size - done]
                if file.readinto(piece) != len(piece):
                    raise OSError("it became shorter while it was read")
                yield piece
    except OSError as error:
        raise ConfigError(f"cannot read {span.path}: {error}") from None
