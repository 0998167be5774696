"""What the bodies of every API are made of, and the fields about the cache that they all take."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, WrapValidator, model_validator
from starlette.datastructures import Headers

from kvrelay.core.retention import DEFAULT_PRIORITY, MAX_RANGES, Retention, TokenRangeRetention
from kvrelay.errors import RequestError
from kvrelay.frontend.frontend import MAX_LABEL_CHARS, CacheOptions
from kvrelay.frontend.sampling_defaults import whole_if_it_is
from kvrelay.web.request import CONVERSATION_HEADERS, as_utf8

MAX_TICKET_CHARS = 1024 * 1024
KEPT_PRIORITY = 50
"""Of a prefix that a client asks to keep for a time: above the default, with room for `kv_cache_retention` above it."""
TTL_MS = {"5m": 300_000, "30m": 1_800_000, "1h": 3_600_000, "12h": 43_200_000, "24h": 86_400_000}

FAIL_FAST = Field(fail_fast=True)
"""Without this, a long list of wrong items would make as long a list of errors."""

TokenIds = Annotated[list[int], FAIL_FAST]
Texts = Annotated[list[str], FAIL_FAST]
JsonObject = dict[str, Any]

Refusals = Mapping[str, tuple[str, list[object]]]
"""Fields that would change the answer, and that this server does not honour.

For each, by its dotted name: the feature that it asks for, and the values that ask for nothing.
"""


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


def text_as(make_entry: Callable[[str], JsonObject]) -> BeforeValidator:
    """For a list that may also be given as the text of its one entry."""
    return BeforeValidator(lambda value: [make_entry(value)] if isinstance(value, str) else value)


def refuse_unsupported(fields: Mapping[str, object], refusals: Refusals) -> None:
    for name, (feature, harmless) in refusals.items():
        field, _, inner = name.partition(".")
        value = fields.get(field)
        if inner:
            value = value.get(inner) if isinstance(value, dict) else None
        if value is not None and not any(value == each and type(value) is type(each) for each in harmless):
            raise RequestError(field, f"{name}: {feature} is not supported")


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


class PromptCacheOptions(Fields):
    mode: Literal["implicit", "explicit"] = "implicit"
    ttl: Literal["30m", "12h"] = "30m"


class CacheFields(Fields):
    cache_salt: str | None = None
    conversation_params: ConversationParams = ConversationParams()
    kv_cache_retention: RetentionFields | None = None
    prompt_cache_key: Annotated[str, Field(max_length=MAX_LABEL_CHARS)] = ""
    prompt_cache_retention: Literal["in_memory", "in-memory", "24h"] = "in_memory"
    prompt_cache_options: PromptCacheOptions | None = None
    explain_cache: bool = False

    def cache_options(self, headers: Headers) -> CacheOptions:
        return CacheOptions(self._salt(headers), self._conversation_id(headers), self._retention(), self.explain_cache)

    def _retention(self) -> Retention | None:
        """OpenAI's fields keep the prompt and the reply. `kv_cache_retention` says more, and so overrides them."""
        if self.kv_cache_retention:
            return self.kv_cache_retention.retention()
        if self.prompt_cache_retention == "24h":
            ttl_ms = TTL_MS["24h"]
        elif (options := self.prompt_cache_options) and options.mode == "implicit":
            ttl_ms = TTL_MS[options.ttl]
        else:
            return None
        return Retention((TokenRangeRetention(priority=KEPT_PRIORITY, duration_ms=ttl_ms),), KEPT_PRIORITY, ttl_ms)

    def _salt(self, headers: Headers) -> str | None:
        salts = {self.cache_salt, *map(as_utf8, headers.getlist("x-cache-salt"))} - {None}
        # If either won, a client could step out of the tenant that a gateway has put it in.
        if len(salts) > 1:
            raise RequestError("cache_salt", "cache_salt and the x-cache-salt header differ")
        return next(iter(salts), None)

    def _conversation_id(self, headers: Headers) -> str | None:
        from_headers = (as_utf8(headers.get(name, "")) for name in CONVERSATION_HEADERS)
        return next(
            filter(None, (self.conversation_params.conversation_id, *from_headers, self.prompt_cache_key)), None
        )


class DisaggregatedParams(Fields):
    request_type: Literal["context_only", "generation_only", "context_and_generation"] = "context_and_generation"
    encoded_opaque_state: Annotated[str, Field(max_length=MAX_TICKET_CHARS)] = ""

    def ticket(self) -> str:
        if not self.encoded_opaque_state:
            message = "disaggregated_params lacks the encoded_opaque_state that the context server gave"
            raise RequestError("disaggregated_params", message)
        return self.encoded_opaque_state


def handoff_params(ticket: str) -> JsonObject:
    """What a context server's reply gives, for a generation server's request to take."""
    return {"request_type": "generation_only", "encoded_opaque_state": ticket}


class GenerationFields(CacheFields):
    """What a request to generate has in every API."""

    model: str | None = None
    stream: bool = False
    disaggregated_params: DisaggregatedParams = DisaggregatedParams()

    @property
    def may_be_slow(self) -> bool:
        """Whether making the prompt may compile a grammar or fetch an image."""
        return True


class ReleaseBody(Fields):
    disaggregated_params: DisaggregatedParams
