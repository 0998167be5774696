"""Options that several commands share. Their values are checked by the settings, as a file's would be."""

import math
import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from kvrelay.system.sizes import parse_size

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_SERVERS = 2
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


def size_of(text: str, option: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise BadParameter(str(error), param_hint=option) from None


def _not_blank(key: str | None) -> str | None:
    key = os.environ.get(_KEY_VARIABLE) if key is None else key  # Click takes an empty variable for an unset one
    if key is not None and not key.strip():  # most likely an unset shell variable
        raise BadParameter("it is empty, which would let everyone in")
    return key and key.strip()


def _in_a_folder(path: Path | None) -> Path | None:
    """Checked now, and not after minutes of measuring."""
    if path and not path.parent.is_dir():
        raise BadParameter(f"the folder {path.parent} does not exist")
    return path


def _a_picture(path: Path | None) -> Path | None:
    if path and path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise BadParameter("the name must end in .png, .svg or .pdf")
    return _in_a_folder(path)


Host = Annotated[str, Option(help="The address to listen on.")]
Port = Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")]
ApiKey = Annotated[
    str | None,
    Option(
        envvar=_KEY_VARIABLE, callback=_not_blank, help="Required of clients on every route but /health and /metrics."
    ),
]
Model = Annotated[str, Option(help="A name on the Hugging Face hub, or a folder.")]
Store = Annotated[StoreKind, Option(case_sensitive=False, help="The kind of pool to start.")]
Config = Annotated[Path | None, Option(metavar="FILE", help=CONFIG_HELP)]
Dtype = Annotated[str | None, Option(help="auto (the default), float32, bfloat16 or float16.")]
KvCacheDtype = Annotated[
    str | None, Option(help="auto (the default) for what the checkpoint declares, fp8, or the model's dtype.")
]
Device = Annotated[str | None, Option(help="auto (the default), cpu, cuda or cuda:N.")]
LoadFormat = Annotated[str | None, Option(help="auto (the default), or dummy for seeded random weights.")]
NumServers = Annotated[int | None, Option(min=1, max=64, help=f"How many take turns. By default, {DEFAULT_SERVERS}.")]
Json = Annotated[
    Path | None, Option(metavar="FILE", dir_okay=False, callback=_in_a_folder, help="Write the figures here.")
]
Plot = Annotated[
    Path | None, Option(metavar="FILE", dir_okay=False, callback=_a_picture, help="Draw them, as PNG, SVG or PDF.")
]
Trace = Annotated[Path, Argument(help="In Mooncake's format: JSON lines, plain or gzipped.")]
Limit = Annotated[int | None, Option(min=1, help="Take only this many requests from the start.")]
TokensPerId = Annotated[int, Option(min=1, max=4096, help="Scales the prompts. 512 keeps their lengths.")]
MaxOutputTokens = Annotated[int | None, Option(min=1, help="Cut longer replies to this.")]
