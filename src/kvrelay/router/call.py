"""A client's request, as it is passed on."""

import re
from dataclasses import dataclass, replace
from typing import Self
from urllib.parse import quote, urlencode

from starlette.requests import Request

from kvrelay.errors import RequestError
from kvrelay.router.body import Json, decode_json, encode_json
from kvrelay.router.prompt import Prompt, read_prompt
from kvrelay.web.apis import Api, api_of
from kvrelay.web.request import CONVERSATION_HEADERS, as_utf8, body_limit, read_bytes
from kvrelay.web.response_ids import ResponseId, item_type

_TRACE_HEADERS = ("traceparent", "tracestate")
_PASSED_HEADERS = ("authorization", "x-api-key", "x-cache-salt", "x-request-id", *_TRACE_HEADERS, *CONVERSATION_HEADERS)
_TAKE_IMAGES = ("/v1/chat/completions", "/v1/responses", "/v1/messages", "/tokenize", "/cache/")
_TAKE_IDS = ("/v1/completions", "/cache/")
_UNFIT_FOR_A_HEADER = re.compile("[\x00-\x08\x0a-\x1f\x7f\udc80-\udcff]")


@dataclass(frozen=True, slots=True)
class Call:
    """Its fields are the servers' to check, so any of them may hold anything."""

    path: str
    headers: list[tuple[str, str]]
    body: Json | None
    method: str = "POST"
    query: str = ""
    as_sent: bytes | None = None
    """The body, while it is unchanged."""
    adapter_version: int = 0
    """If not 0, its model is an adapter that has been loaded or unloaded through this router."""

    @classmethod
    async def read(cls, request: Request) -> Self:
        path = request.scope["path"]
        if ".." in path.split("/"):  # in a model's name, it would lead to any route of the server
            raise RequestError("model", "a model's name cannot have '..' between slashes")
        max_bytes = body_limit(path.startswith(_TAKE_IMAGES))  # only a server knows whether its model reads images
        body, as_sent = None, None
        if request.method == "POST":
            as_sent = await read_bytes(request, max_bytes)
            body = await decode_json(as_sent, may_have_ids=path.startswith(_TAKE_IDS))
        headers = [(name, _as_text(name, value)) for name, value in request.headers.items() if name in _PASSED_HEADERS]
        return cls(quote(path), headers, body, request.method, urlencode(request.query_params.multi_items()), as_sent)

    @property
    def fields(self) -> Json:
        return self.body or {}

    @property
    def api(self) -> Api:
        return api_of(self.path)

    @property
    def conversation(self) -> str | None:
        """By the servers' rule: the body's, a header's, the `prompt_cache_key`, or else the chain of responses."""
        params, headers = self.fields.get("conversation_params"), dict(reversed(self.headers))
        in_body = params.get("conversation_id") if isinstance(params, dict) else None
        previous = ResponseId.within(self.fields.get("previous_response_id"))
        in_headers = map(headers.get, CONVERSATION_HEADERS)
        names = (in_body, *in_headers, self.fields.get("prompt_cache_key"), previous and previous.chain)
        return next((each for each in names if _is_a_name(each)), None)

    @property
    def prompt(self) -> Prompt:
        return read_prompt(self.fields, dict(reversed(self.headers)).get("x-cache-salt"), self.adapter_version)

    @property
    def is_streamed(self) -> bool:
        return bool(self.fields.get("stream"))

    @property
    def stored_ids(self) -> list[str]:
        """Of the response that it continues, and of the items that it refers to."""
        items = given if isinstance(given := self.fields.get("input"), list) else ()
        references = (each for each in items if isinstance(each, dict) and item_type(each) == "item_reference")
        ids = (self.fields.get("previous_response_id"), *(each.get("id") for each in references))
        return [str(each) for each in ids if ResponseId.within(each)]

    @property
    def is_a_batch(self) -> bool:
        prompt = self.fields.get("prompt")
        return isinstance(prompt, list) and len(prompt) > 1 and isinstance(prompt[0], str | list)

    def changed(self, *removed: str, **added: object) -> Self:
        kept = {name: value for name, value in self.fields.items() if name not in removed}
        return replace(self, body=kept | added, as_sent=None)

    def encoded_body(self) -> bytes | None:
        return self.as_sent if self.as_sent or self.body is None else encode_json(self.body)


def _is_a_name(value: object) -> bool:
    return isinstance(value, str) and bool(value)


def _as_text(name: str, header: str) -> str:
    """Refused and not mended, since two salts must never become one."""
    text = as_utf8(header)
    if _UNFIT_FOR_A_HEADER.search(text):
        raise RequestError("", f"the {name} header must be UTF-8, with no control characters")
    return text
