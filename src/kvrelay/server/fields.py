"""What the bodies of every API are made of."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, WrapValidator, model_validator

from kvrelay.core.retention import DEFAULT_PRIORITY, MAX_RANGES, Retention, TokenRangeRetention
from kvrelay.errors import RequestError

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
        return {key: _whole_if_it_is(value) for key, value in data.items() if value is not None}


def _whole_if_it_is(value: object) -> object:
    """To JSON Schema 64.0 is an integer, and clients that have only floats write it so."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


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
