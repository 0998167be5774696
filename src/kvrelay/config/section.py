"""What all sections of the settings share: strict keys, lenient spelling."""

from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, PlainValidator, model_validator

from kvrelay.config.paths import expand_user
from kvrelay.config.sizes import parse_size


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _size_or_auto(value: object) -> int | str:
    return "auto" if _lower(value) == "auto" else parse_size(value)


AnyCase = BeforeValidator(_lower)
Size = Annotated[int, BeforeValidator(parse_size)]
SizeOrAuto = Annotated[int | Literal["auto"], PlainValidator(_size_or_auto)]
UserPath = Annotated[Path, AfterValidator(lambda path: expand_user(path).absolute())]


class Section(BaseModel):
    """A frozen group of settings in which an unknown key is an error, and a null leaves the default."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        if data is None:  # a YAML heading with nothing under it
            return {}
        if not isinstance(data, Mapping):
            return data
        for key in data:
            if key not in cls.model_fields:
                nearest = get_close_matches(str(key), cls.model_fields, n=1, cutoff=0.4)
                raise ValueError(f"unknown key {key!r}" + (f"; did you mean {nearest[0]!r}?" if nearest else ""))
        return {key: value for key, value in data.items() if value is not None}
