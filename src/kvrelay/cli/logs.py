"""Where a command's log goes."""

import logging
import os

from kvrelay.errors import ConfigError


def configure_logging() -> None:
    """Our own lines at KVRELAY_LOG_LEVEL, and only warnings from libraries, on stderr."""
    level = os.environ.get("KVRELAY_LOG_LEVEL", "INFO").upper()
    if level not in logging.getLevelNamesMapping():
        raise ConfigError(f"KVRELAY_LOG_LEVEL must be DEBUG, INFO, WARNING or ERROR, not {level!r}")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("kvrelay").setLevel(level)
