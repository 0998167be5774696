"""Serves the routes that read and delete stored responses."""

import asyncio
from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec
from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from kvrelay.errors import RequestError
from kvrelay.server.fields import CacheFields, JsonObject
from kvrelay.server.responses.body import StoredItemsBody
from kvrelay.server.responses.history import not_found
from kvrelay.server.responses.store import ResponseStore, Stored
from kvrelay.web.request import read_body, read_query


class Query(BaseModel):
    cache_salt: str | None = None
    stream: bool = False
    after: str | None = None
    limit: Annotated[int, Field(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


class StoredRoutes:
    def __init__(self, store: ResponseStore, max_bytes: int) -> None:
        """`max_bytes` is the limit on a request's body, which the items that it names must also fit."""
        self._store, self._max_bytes = store, max_bytes

    async def get(self, request: Request, response_id: str) -> Response:
        """A stored response."""
        if read_query(request, Query).stream:
            raise RequestError("stream", "stream: streaming a stored response is not supported")
        return _json(msgspec.Raw(self._stored(request, response_id).response))

    async def delete(self, request: Request, response_id: str) -> Response:
        """Forgets a stored response. Later ones that continued it keep their copies of its items."""
        self._stored(request, response_id)
        self._store.delete(_salt(request, read_query(request, Query).cache_salt), response_id)
        return JSONResponse({"id": response_id, "object": "response", "deleted": True})

    async def input_items(self, request: Request, response_id: str) -> Response:
        """A page of the items that a stored response answered."""
        inputs = self._stored(request, response_id).inputs
        return _json(await asyncio.to_thread(_page, inputs, read_query(request, Query)))

    async def items(self, request: Request) -> Response:
        """For the router: the items that these ids of responses and of items stand for, if this server has them."""
        body = await read_body(request, StoredItemsBody)
        found = self._store.items(_salt(request, body.cache_salt), body.ids, self._max_bytes)
        return _json({"items": {name: list(map(msgspec.Raw, items)) for name, items in found.items()}})

    def _stored(self, request: Request, response_id: str) -> Stored:
        if (stored := self._store.get(_salt(request, read_query(request, Query).cache_salt), response_id)) is None:
            raise not_found(response_id)
        return stored


def _salt(request: Request, given: str | None) -> str | None:
    return CacheFields(cache_salt=given).cache_options(request.headers).cache_salt


def _page(inputs: Sequence[bytes], query: Query) -> JsonObject:
    items = list(map(msgspec.json.decode, inputs if query.order == "asc" else reversed(inputs)))
    places = {item["id"]: place for place, item in enumerate(items, 1)}
    if query.after is not None and query.after not in places:
        raise RequestError("after", "after names no input item of this response")
    start = 0 if query.after is None else places[query.after]
    page = list(map(_listed, items[start : start + query.limit]))
    first, last = (page[0]["id"], page[-1]["id"]) if page else (None, None)
    has_more = start + query.limit < len(items)
    return {"object": "list", "data": page, "first_id": first, "last_id": last, "has_more": has_more}


def _listed(item: JsonObject) -> JsonObject:
    """A request may give an assistant's message in a short form, which a list does not have."""
    if item.get("role") != "assistant":
        return item
    parts = (part | {"type": "output_text", "annotations": []} if "text" in part else part for part in item["content"])
    return item | {"content": list(parts)}


def _json(document: object) -> Response:
    return Response(msgspec.json.encode(document), media_type="application/json")
