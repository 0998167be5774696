"""Options that several commands share. Their values are checked by the settings, as a file's would be."""

import math
import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIG_HELP = "Settings in YAML or JSON. Flags beat the file."
_KEY_VARIABLE = "KVRELAY_API_KEY"


class StoreKind(StrEnum):
    FOLDER = "folder"
    MOONCAKE = "mooncake"


def finite(number: float | None) -> float | None:
    """For an option's callback, since NaN passes any range."""
    if number is not None and not math.isfinite(number):
        raise BadParameter("it must be a finite number")
    return number


def _not_blank(key: str | None) -> str | None:
    key = os.environ.get(_KEY_VARIABLE) if key is None else key  # Click takes an empty variable for an unset one
    if key is not None and not key.strip():  # most likely an unset shell variable
        raise BadParameter("it is empty, which would let everyone in")
    return key and key.strip()


Host = Annotated[str, Option(help="The address to listen on.")]
Port = Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")]
ApiKey = Annotated[
    str | None,
    Option(envvar=_KEY_VARIABLE, callback=_not_blank, help="Required of clients on every route but /health."),
]
Model = Annotated[str, Option(help="A name on the Hugging Face hub, or a folder.")]
Store = Annotated[StoreKind, Option(case_sensitive=False, help="The kind of pool to start.")]
Config = Annotated[Path | None, Option(metavar="FILE", help=CONFIG_HELP)]
Dtype = Annotated[str | None, Option(help="auto (the default), float32, bfloat16 or float16.")]
Device = Annotated[str | None, Option(help="auto (the default), cpu, cuda or cuda:N.")]
LoadFormat = Annotated[str | None, Option(help="auto (the default), or dummy for seeded random weights.")]
