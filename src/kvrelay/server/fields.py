"""What the bodies of every API are made of, and the fields about the cache that they all take."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, WrapValidator, model_validator
from starlette.datastructures import Headers

from kvrelay.core.retention import DEFAULT_PRIORITY, MAX_RANGES, Retention, TokenRangeRetention
from kvrelay.errors import RequestError
from kvrelay.frontend.frontend import CacheOptions
from kvrelay.frontend.sampling_defaults import whole_if_it_is
from kvrelay.web.request import CONVERSATION_HEADERS, as_utf8

MAX_TICKET_CHARS = 1024 * 1024

FAIL_FAST = Field(fail_fast=True)
"""Without this, a long list of wrong items would make as long a list of errors."""

TokenIds = Annotated[list[int], FAIL_FAST]
Texts = Annotated[list[str], FAIL_FAST]
JsonObject = dict[str, Any]


class Fields(BaseModel):
    """Unknown fields are ignored, since routers add their own, and null asks for the default."""

    model_config = ConfigDict(strict=True, frozen=True, extra="ignore")

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        return {key: whole_if_it_is(value) for key, value in data.items() if value is not None}


def or_else(field: str, expected: str, *, subject: str | None = None) -> WrapValidator:
    """One plain message for a union, in place of a complaint from each of its members."""

    def validate(value: object, handler: Any) -> object:
        try:
            return handler(value)
        except ValidationError:
            raise RequestError(field, f"{subject or field} must be {expected}") from None

    return WrapValidator(validate)


class TokenRangeFields(Fields):
    token_start: int = 0
    token_end: int | None = None
    priority: int = DEFAULT_PRIORITY
    duration_ms: int | None = None


class RetentionFields(Fields):
    token_range_retention_configs: Annotated[list[TokenRangeFields], Field(max_length=MAX_RANGES, fail_fast=True)] = (
        Field(default_factory=list)
    )
    decode_retention_priority: int | None = None
    decode_duration_ms: int | None = None

    def retention(self) -> Retention:
        ranges = tuple(TokenRangeRetention(**dict(each)) for each in self.token_range_retention_configs)
        return Retention(ranges, self.decode_retention_priority, self.decode_duration_ms)


class ConversationParams(Fields):
    conversation_id: str | None = None


class CacheFields(Fields):
    cache_salt: str | None = None
    conversation_params: ConversationParams = ConversationParams()
    kv_cache_retention: RetentionFields | None = None

    def cache_options(self, headers: Headers) -> CacheOptions:
        retention = self.kv_cache_retention.retention() if self.kv_cache_retention else None
        return CacheOptions(self._salt(headers), self._conversation_id(headers), retention)

    def _salt(self, headers: Headers) -> str | None:
        salts = {self.cache_salt, *map(as_utf8, headers.getlist("x-cache-salt"))} - {None}
        # If either won, a client could step out of the tenant that a gateway has put it in.
        if len(salts) > 1:
            raise RequestError("cache_salt", "cache_salt and the x-cache-salt header differ")
        return next(iter(salts), None)

    def _conversation_id(self, headers: Headers) -> str | None:
        from_headers = (as_utf8(headers.get(name, "")) for name in CONVERSATION_HEADERS)
        return self.conversation_params.conversation_id or next(filter(None, from_headers), None)


class DisaggregatedParams(Fields):
    request_type: Literal["context_only", "generation_only", "context_and_generation"] = "context_and_generation"
    encoded_opaque_state: Annotated[str, Field(max_length=MAX_TICKET_CHARS)] = ""

    def ticket(self) -> str:
        if not self.encoded_opaque_state:
            message = "disaggregated_params lacks the encoded_opaque_state that the context server gave"
            raise RequestError("disaggregated_params", message)
        return self.encoded_opaque_state


class ReleaseBody(Fields):
    disaggregated_params: DisaggregatedParams
