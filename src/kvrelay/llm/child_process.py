"""How the processes that a server starts begin and end."""

import logging
import os
import sys
from typing import NoReturn


def set_up_logging(at_least: str = "DEBUG") -> None:
    """At KVRELAY_LOG_LEVEL. Unless that is DEBUG, nothing below `at_least` is logged."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    levels = logging.getLevelNamesMapping()
    level = levels.get(os.environ.get("KVRELAY_LOG_LEVEL", "INFO").upper(), logging.INFO)
    logging.getLogger("kvrelay").setLevel(level if level == logging.DEBUG else max(level, levels[at_least]))
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def exit_now(status: int) -> NoReturn:
    """A thread that is stuck in a collective or in the store would keep a normal exit waiting."""
    sys.stderr.flush()
    os._exit(status)
