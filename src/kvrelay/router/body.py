"""Parses a request's body, but for a prompt's token ids. To parse those would be most of the router's work."""

import re
import secrets
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json

from kvrelay.errors import RequestError
from kvrelay.web.request import parse_object

Json = dict[str, Any]

_IDS_BEGIN = re.compile(rb'"prompt"\s*:\s*\[(?=\s*\d)')
_STAND_IN = secrets.token_hex(16)
"""Takes the place of the ids, to show whether they were the body's own prompt. No client can guess it."""


@dataclass(frozen=True, slots=True)
class TokenIds:
    """What stands between a list's brackets. It has no string, list or object, and is the server's to check."""

    text: bytes


async def decode_json(raw: bytes, *, may_have_ids: bool) -> Json:
    if may_have_ids and (cut := _cut_ids(raw)):
        rest, ids = cut
        with suppress(RequestError):  # parsing it whole gives the fault's true place
            if (fields := await parse_object(rest)).get("prompt") == _STAND_IN:
                return fields | {"prompt": ids}
    return await parse_object(raw)


def encode_json(fields: Json) -> bytes:
    """NaN stays NaN, for the server to refuse. As null it would ask for the default."""
    if not isinstance(ids := fields.get("prompt"), TokenIds):
        return to_json(fields, inf_nan_mode="constants")
    return encode_json(fields | {"prompt": _STAND_IN}).replace(to_json(_STAND_IN), b"[%b]" % ids.text)


def _cut_ids(raw: bytes) -> tuple[bytes, TokenIds] | None:
    """The body with the stand-in, and the ids, if the first `prompt` in it is a flat list."""
    if not (opening := _IDS_BEGIN.match(raw, raw.find(b'"prompt"'))) or (end := raw.find(b"]", opening.end())) < 0:
        return None
    text = raw[opening.end() : end]
    if b'"' in text or b"[" in text or b"{" in text:
        return None
    return raw[: opening.end() - 1] + to_json(_STAND_IN) + raw[end + 1 :], TokenIds(text)
