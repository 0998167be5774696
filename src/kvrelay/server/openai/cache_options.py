"""A request's salt, conversation and retention, from its body and its headers."""

from starlette.datastructures import Headers

from kvrelay.errors import RequestError
from kvrelay.frontend.frontend import CacheOptions
from kvrelay.server.openai.bodies.generation import GenerationBody
from kvrelay.web.headers import CONVERSATION_HEADERS, as_utf8


def cache_options(body: GenerationBody, headers: Headers) -> CacheOptions:
    retention = body.kv_cache_retention.retention() if body.kv_cache_retention else None
    return CacheOptions(_salt(body, headers), _conversation_id(body, headers), retention)


def _salt(body: GenerationBody, headers: Headers) -> str | None:
    salts = {body.cache_salt, *map(as_utf8, headers.getlist("x-cache-salt"))} - {None}
    # If either won, a client could step out of the tenant that a gateway has put it in.
    if len(salts) > 1:
        raise RequestError("cache_salt", "cache_salt and the x-cache-salt header differ")
    return next(iter(salts), None)


def _conversation_id(body: GenerationBody, headers: Headers) -> str | None:
    from_headers = (as_utf8(headers.get(name, "")) for name in CONVERSATION_HEADERS)
    return body.conversation_params.conversation_id or next(filter(None, from_headers), None)
