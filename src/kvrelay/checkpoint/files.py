"""Finds a model's files. Imports neither torch nor transformers, so the HTTP process can use it."""

import glob
from collections.abc import Callable
from functools import partial
from pathlib import Path

from kvrelay.checkpoint.checks import CHECKED_FILES, check_checkpoint, check_no_adapter
from kvrelay.checkpoint.json_files import read_json
from kvrelay.checkpoint.weights import INDEX, SINGLE_FILE, main_file, read_index
from kvrelay.errors import ConfigError
from kvrelay.system.files import expand_user

HEAD_PICKLE = "pytorch_model.bin"

_TEXT_FILES = ["*.json", "*.jinja", "*.model", "*.txt"]

_Download = Callable[[list[str]], Path]
"""Fetches a repository's files that match some patterns, and gives their folder."""


def resolve_model(model: str, revision: str | None = None, *, weights: bool = True) -> Path:
    """The folder of `model`, which is a folder already or a name on the Hugging Face hub."""
    return _resolve(model, revision, _fetch_model if weights else _fetch_text)


def resolve_config(model: str, revision: str | None = None) -> Path:
    """The same with only the files that `check_checkpoint` reads."""
    return _resolve(model, revision, lambda download: download(list(CHECKED_FILES)))


def resolve_head(head: str) -> Path:
    """The same for a draft head, whose repository gives its pickle if it has no safetensors."""
    return _resolve(head, None, _fetch_head)


def _resolve(model: str, revision: str | None, fetch: Callable[[_Download], Path]) -> Path:
    folder = expand_user(model)
    if not folder.is_dir():
        if model.startswith(("/", ".", "~")):
            raise ConfigError(f"model folder {model!r} does not exist")
        from kvrelay.checkpoint.download import download  # the hub's client is slow to import

        folder = fetch(partial(download, model, revision))
    elif revision not in (None, "main"):
        raise ConfigError(f"revision {revision!r} chooses a commit on the hub, but {model!r} is a folder")
    if not (folder / "config.json").is_file():
        check_no_adapter(folder)
        raise ConfigError(f"model {model!r} has no config.json")
    return folder.absolute()


def _fetch_model(download: _Download) -> Path:
    """The small files come first, so that nobody waits for weights that are then refused."""
    folder = download([*CHECKED_FILES, "*.safetensors.index.json"])
    check_checkpoint(folder)
    return _fetch_weights(download, folder)


def _fetch_head(download: _Download) -> Path:
    folder = _fetch_weights(download, _fetch_text(download))
    if (folder / SINGLE_FILE).is_file() or (folder / INDEX).is_file():
        return folder
    return download([*_TEXT_FILES, HEAD_PICKLE])


def _fetch_text(download: _Download) -> Path:
    return download(_TEXT_FILES)


def _fetch_weights(download: _Download, folder: Path) -> Path:
    """`folder` has the config and any index."""
    main = main_file(read_json(folder / "config.json"))
    index = folder / (main or INDEX)
    names = [main or SINGLE_FILE, *(read_index(index) if index.suffix == ".json" else ())]
    return download([*_TEXT_FILES, *map(glob.escape, names)])
