"""Where the log of each of our processes goes."""

import logging
import os

from kvrelay.errors import ConfigError


def configure_logging(at_least: int = logging.DEBUG) -> None:
    """Our own lines at KVRELAY_LOG_LEVEL, and only warnings from libraries, on stderr.

    Unless that level is DEBUG, nothing below `at_least` is logged.
    """
    name = os.environ.get("KVRELAY_LOG_LEVEL", "").strip().upper() or "INFO"
    if (level := logging.getLevelNamesMapping().get(name)) is None:
        raise ConfigError(f"KVRELAY_LOG_LEVEL must be DEBUG, INFO, WARNING or ERROR, not {name!r}")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("kvrelay").setLevel(level if level == logging.DEBUG else max(level, at_least))
