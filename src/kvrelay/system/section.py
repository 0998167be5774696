"""What all sections of the settings share: strict keys, lenient spelling."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainValidator,
    ValidationError,
    model_validator,
)

from kvrelay.system.files import expand_user
from kvrelay.system.sizes import parse_size


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _size_or_auto(value: object) -> int | str:
    return "auto" if _lower(value) == "auto" else parse_size(value)


def _absolute(path: Path) -> Path:
    if str(path).startswith("$"):  # it would become a folder of that name
        raise ValueError(f"variables are not expanded, so write {path} in full, or with ~")
    return expand_user(path).absolute()


def _takes_a_switch(annotation: Any) -> bool:
    return annotation is bool or bool in get_args(annotation)


AnyCase = BeforeValidator(_lower)
Size = Annotated[int, BeforeValidator(parse_size)]
SizeOrAuto = Annotated[int | Literal["auto"], PlainValidator(_size_or_auto)]
UserPath = Annotated[Path, AfterValidator(_absolute)]


class UnknownKey(ValueError):
    def __init__(self, key: object, known: Iterable[str]) -> None:
        self.key, self.known = str(key), list(known)
        super().__init__(f"unknown key {key!r}")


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
        for key, value in data.items():
            if key not in cls.model_fields:
                raise UnknownKey(key, cls.model_fields)
            if isinstance(value, bool) and not _takes_a_switch(cls.model_fields[key].annotation):  # or yes would be 1
                raise ValueError(f"{key} is not a switch, so it cannot be {str(value).lower()}")
        return {key: value for key, value in data.items() if value is not None}


def explain(error: ValidationError, hint: Callable[[UnknownKey], str] = lambda _: "") -> str:
    """One line for each fault, led by the dotted name of the setting."""
    lines = []
    for fault in error.errors():
        where, message = ".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, ")
        if fault["type"] not in ("value_error", "missing"):
            message += f", not {fault['input']!r}"
        if isinstance(cause := fault.get("ctx", {}).get("error"), UnknownKey):
            message += hint(cause)
        lines.append(f"{where}: {message}" if where else message)
    return "\n".join(lines)
