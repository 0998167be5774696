"""Reads a request's body, but for a prompt's token ids. To parse those would be most of the router's work."""

import codecs
import re
import secrets
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import RootModel
from pydantic_core import to_json
from starlette.requests import Request
from starlette.types import Message, Receive

from kvrelay.errors import RequestError
from kvrelay.web.request import read_body

Json = dict[str, Any]

_OBJECT = RootModel[Json]
_IDS_BEGIN = re.compile(rb'"prompt"\s*:\s*\[(?=\s*\d)')
_STAND_IN = secrets.token_hex(16)
"""Takes the place of the ids, to show whether they were the body's own prompt. No client can guess it."""


@dataclass(frozen=True, slots=True)
class TokenIds:
    """What stands between a list's brackets. It has no string, list or object, and is the server's to check."""

    text: bytes


async def read_json(request: Request, max_bytes: int, *, may_have_ids: bool) -> tuple[Json, bytes]:
    """The fields, and the body as it was sent."""
    reader = _Reader(request.receive, max_bytes, may_have_ids)
    with suppress(RequestError):  # reading it whole gives the fault's true place
        fields = (await read_body(Request(request.scope, reader.without_ids), _OBJECT, max_bytes)).root
        if reader.ids is None:
            return fields, reader.raw
        if fields.get("prompt") == _STAND_IN:
            return fields | {"prompt": reader.ids}, reader.raw
    return (await read_body(Request(request.scope, reader.again), _OBJECT, max_bytes)).root, reader.raw


def encode_json(fields: Json) -> bytes:
    """NaN stays NaN, for the server to refuse. As null it would ask for the default."""
    if not isinstance(ids := fields.get("prompt"), TokenIds):
        return to_json(fields, inf_nan_mode="constants")
    return encode_json(fields | {"prompt": _STAND_IN}).replace(to_json(_STAND_IN), b"[%b]" % ids.text)


class _Reader:
    """Its methods are ASGI's `receive`, and give the body in one piece."""

    def __init__(self, receive: Receive, max_bytes: int, may_have_ids: bool) -> None:
        self._receive, self._max_bytes, self._may_have_ids = receive, max_bytes, may_have_ids
        self.raw = b""
        self.ids: TokenIds | None = None

    async def without_ids(self) -> Message:
        pieces, size, message = [], 0, dict[str, Any](more_body=True)
        while message.get("more_body"):
            message = dict(await self._receive())
            pieces.append(message.get("body", b""))
            if (size := size + len(pieces[-1])) > self._max_bytes:
                return message | {"body": b"".join(pieces)}  # for `read_body` to refuse
        self.raw = b"".join(pieces).removeprefix(codecs.BOM_UTF8)
        return message | {"body": self._cut_ids() if self._may_have_ids else self.raw}

    async def again(self) -> Message:
        return {"type": "http.request", "body": self.raw}

    def _cut_ids(self) -> bytes:
        raw = self.raw
        if not (opening := _IDS_BEGIN.match(raw, raw.find(b'"prompt"'))) or (end := raw.find(b"]", opening.end())) < 0:
            return raw
        text = raw[opening.end() : end]
        if b'"' in text or b"[" in text or b"{" in text:
            return raw
        self.ids = TokenIds(text)
        return raw[: opening.end() - 1] + to_json(_STAND_IN) + raw[end + 1 :]
