"""Reads the fields of a request in any protocol."""

from collections.abc import Iterable, Sized
from typing import Any, NamedTuple

from kvrelay.core.messages import Ready
from kvrelay.errors import ContextLengthError, RequestError

MAX_ID_CHARS = 1024


class Limit(NamedTuple):
    field: str
    value: Sized
    most: int
    unit: str


def check_sizes(prompt: Sized, info: Ready, limits: Iterable[Limit]) -> None:
    """Before any list is unpacked into Python objects, which take many times the memory."""
    if len(prompt) >= info.max_seq_len:
        raise ContextLengthError.of("prompt", info.max_seq_len, f"{len(prompt)} prompt tokens and 1 to generate")
    for field, value, most, unit in limits:
        if len(value) > most:
            raise RequestError(field, f"{len(value)} {unit} are more than the limit of {most}")


def given_fields(message: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(message, name) for name in names if message.HasField(name)}
