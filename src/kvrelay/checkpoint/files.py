"""Finds a model's files. Imports neither torch nor transformers, so the HTTP process can use it."""

import glob
from collections.abc import Callable
from pathlib import Path

from kvrelay.checkpoint.checks import CHECKED_FILES, check_checkpoint, check_no_adapter
from kvrelay.checkpoint.json_files import read_json
from kvrelay.checkpoint.weights import INDEX, SINGLE_FILE, main_file, read_index
from kvrelay.errors import ConfigError
from kvrelay.system.files import expand_user

HEAD_PICKLE = "pytorch_model.bin"

_TEXT_FILES = ["*.json", "*.jinja", "*.model", "*.txt"]


def resolve_model(model: str, *, weights: bool = True) -> Path:
    """The folder of `model`, which is a folder already or a name on the Hugging Face hub."""
    return _resolve(model, _fetch_model if weights else _fetch_text)


def resolve_head(head: str) -> Path:
    """The same for a draft head, whose repository gives its pickle if it has no safetensors."""
    return _resolve(head, _fetch_head)


def _resolve(model: str, fetch: Callable[[str], Path]) -> Path:
    folder = expand_user(model)
    if not folder.is_dir():
        if model.startswith(("/", ".", "~")):
            raise ConfigError(f"model folder {model!r} does not exist")
        folder = fetch(model)
    if not (folder / "config.json").is_file():
        check_no_adapter(folder)
        raise ConfigError(f"model {model!r} has no config.json")
    return folder.absolute()


def _fetch_model(model: str) -> Path:
    """The small files come first, so that nobody waits for weights that are then refused."""
    folder = _download(model, [*CHECKED_FILES, "*.safetensors.index.json"])
    check_checkpoint(folder)
    return _fetch_weights(model, folder)


def _fetch_head(head: str) -> Path:
    folder = _fetch_weights(head, _fetch_text(head))
    if (folder / SINGLE_FILE).is_file() or (folder / INDEX).is_file():
        return folder
    return _download(head, [*_TEXT_FILES, HEAD_PICKLE])


def _fetch_text(model: str) -> Path:
    return _download(model, _TEXT_FILES)


def _fetch_weights(model: str, folder: Path) -> Path:
    """`folder` has the config and any index."""
    main = main_file(read_json(folder / "config.json"))
    index = folder / (main or INDEX)
    names = [main or SINGLE_FILE, *(read_index(index) if index.suffix == ".json" else ())]
    return _download(model, [*_TEXT_FILES, *map(glob.escape, names)])


def _download(model: str, patterns: list[str]) -> Path:
    from kvrelay.checkpoint.download import download  # the hub's client is slow to import

    return download(model, patterns)
