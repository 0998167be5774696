"""Options that several commands share. Their values are checked by the settings, as a file's would be."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class StoreKind(StrEnum):
    FOLDER = "folder"
    MOONCAKE = "mooncake"


Model = Annotated[str, Option(help="A name on the Hugging Face hub, or a folder.")]
Store = Annotated[StoreKind, Option(case_sensitive=False, help="The kind of pool to start.")]
Config = Annotated[Path | None, Option(metavar="FILE", help="Settings in YAML or JSON. Flags beat the file.")]
Dtype = Annotated[str | None, Option(help="auto (the default), float32, bfloat16 or float16.")]
Device = Annotated[str | None, Option(help="auto (the default), cpu, cuda or cuda:N.")]
LoadFormat = Annotated[str | None, Option(help="auto (the default), or dummy for seeded random weights.")]
