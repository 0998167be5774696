"""What every body is made of."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, WrapValidator, model_validator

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
    def _drop_nulls(cls, data: object) -> object:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


def or_else(field: str, expected: str, *, subject: str | None = None) -> WrapValidator:
    """One plain message for a union, in place of a complaint from each of its members."""

    def validate(value: object, handler: Any) -> object:
        try:
            return handler(value)
        except ValidationError:
            raise RequestError(field, f"{subject or field} must be {expected}") from None

    return WrapValidator(validate)
