"""Reads a request's JSON within limits, saying which field is at fault, and the headers that label it."""

import asyncio
import codecs
import io
import re
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request

from kvrelay.errors import RequestError
from kvrelay.system.sizes import MIB, format_size
from kvrelay.web.errors import HttpError

MAX_BODY_BYTES = 16 * MIB
MAX_BODY_BYTES_WITH_IMAGES = 64 * MIB
QUICK_BYTES = MIB // 4
"""A longer body is checked on a thread, so that streams go on meanwhile."""
MAX_BRACKETS = 500_000
"""An empty list or object takes 20 times more memory parsed than written, so the size limit alone is too loose."""
BODY_TIMEOUT_S = 60

Body = TypeVar("Body", bound=BaseModel)

CONVERSATION_HEADERS = (
    "x-session-id",
    "x-correlation-id",
    "x-session-affinity",
    "x-multi-turn-session-id",
    "x-claude-code-session-id",
)
"""The first of these names a request's conversation, unless its body does."""


def body_limit(has_images: bool) -> int:
    return MAX_BODY_BYTES_WITH_IMAGES if has_images else MAX_BODY_BYTES


async def read_body(request: Request, schema: type[Body], max_bytes: int = MAX_BODY_BYTES) -> Body:
    raw = await read_bytes(request, max_bytes)
    return _decode(raw, schema) if len(raw) <= QUICK_BYTES else await asyncio.to_thread(_decode, raw, schema)


async def parse_object(raw: bytes) -> dict[str, Any]:
    """For a body whose fields are someone else's to check."""
    return _parse(raw) if len(raw) <= QUICK_BYTES else await asyncio.to_thread(_parse, raw)


def read_query(request: Request, schema: type[Body]) -> Body:
    return _validate(dict(request.query_params), schema)


async def read_field_names(request: Request) -> list[str]:
    """Of a short body that may be left out."""
    raw = await read_bytes(request, QUICK_BYTES)
    return list(_parse(raw)) if raw.strip() else []


async def read_bytes(request: Request, max_bytes: int) -> bytes:
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            return (await _read_pieces(request, max_bytes)).removeprefix(codecs.BOM_UTF8)
    except (TimeoutError, ClientDisconnect):
        raise HttpError(408, f"the body did not arrive within {BODY_TIMEOUT_S} s") from None


async def _read_pieces(request: Request, max_bytes: int) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)), max_bytes)
    raw = io.BytesIO()  # unlike a bytearray, it gives its bytes without copying them
    async for piece in request.stream():
        raw.write(piece)
        _check_size(raw.tell(), max_bytes)  # a chunked body declares no length
    return raw.getvalue()


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise HttpError(413, f"the body is larger than {format_size(max_bytes)}")


def _decode(raw: bytes, schema: type[Body]) -> Body:
    return _validate(_parse(raw), schema)


def _parse(raw: bytes) -> dict[str, Any]:
    if len(raw) > MAX_BRACKETS and raw.count(b"[") + raw.count(b"{") > MAX_BRACKETS:
        raise HttpError(413, f"the body has more than {MAX_BRACKETS} opening brackets")
    try:
        data = from_json(raw, cache_strings=False)  # refuses lone surrogates, and nesting deeper than 200
    except ValueError as error:
        field = _field_at_fault(raw, str(error))
        where = f" in or after {field}" if field else ""
        raise RequestError(field, f"the body is not valid JSON{where}: {error}") from None
    if not isinstance(data, dict):
        raise RequestError("", "the body must be a JSON object")
    return data


def _field_at_fault(raw: bytes, message: str) -> str:
    """The last top-level field begun before the place that the parser's message names, or "" if there is none."""
    place = re.search(r"line (\d+) column (\d+)$", message)
    if place is None:
        return ""
    line, column = map(int, place.groups())
    line_start = len(raw) - len(raw.split(b"\n", line - 1)[-1])
    head = raw[: line_start + max(column - 2, 0)]
    try:
        fields = from_json(head, allow_partial="trailing-strings", cache_strings=False)
    except ValueError:
        return ""
    return next(reversed(fields), "")[:100] if isinstance(fields, dict) else ""


def _validate(data: dict[str, Any], schema: type[Body]) -> Body:
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, RequestError):
        raise cause
    path = ".".join(str(step)[:100] for step in fault["loc"])
    raise RequestError(str(fault["loc"][0]), f"{path}: {fault['msg'][:500]}")  # it may quote the input


def as_utf8(header: str) -> str:
    """So that a label means the same in a header as in the body. Bytes that are not UTF-8 become lone surrogates."""
    return header.encode("latin-1").decode(errors="surrogateescape")
