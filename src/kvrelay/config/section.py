"""What all sections of the settings share: strict keys, lenient spelling."""

from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, PlainValidator, model_validator

from kvrelay.config.sizes import parse_size


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _size_or_auto(value: object) -> int | str:
    return "auto" if _lower(value) == "auto" else parse_size(value)


AnyCase = BeforeValidator(_lower)
Size = Annotated[int, BeforeValidator(parse_size)]
SizeOrAuto = Annotated[int | Literal["auto"], PlainValidator(_size_or_auto)]
UserPath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


class Section(BaseModel):
    """A frozen group of settings in which an unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)

    unsupported: ClassVar[Mapping[str, str]] = {}
    """Keys known from other servers, with the feature that each asks for."""

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        if data is None:  # a YAML heading with nothing under it
            return {}
        for key in data if isinstance(data, Mapping) else ():
            if key in cls.unsupported:
                raise ValueError(f"{key}: {cls.unsupported[key]} is not supported")
            if key not in cls.model_fields:
                nearest = get_close_matches(str(key), cls.model_fields, n=1, cutoff=0.4)
                raise ValueError(f"unknown key {key!r}" + (f"; did you mean {nearest[0]!r}?" if nearest else ""))
        return data
