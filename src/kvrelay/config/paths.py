"""Paths as people write them."""

from pathlib import Path

from kvrelay.errors import ConfigError


def expand_user(path: str | Path) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise ConfigError(f"cannot find the home folder that {path} starts with") from None
