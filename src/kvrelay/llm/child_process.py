"""How the processes that a server starts begin and end."""

import logging
import os
import sys
from typing import NoReturn

from kvrelay.config.logs import configure_logging


def set_up_output(at_least: int = logging.DEBUG) -> None:
    configure_logging(at_least)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def exit_now(status: int) -> NoReturn:
    """A thread that is stuck in a collective or in the store would keep a normal exit waiting."""
    sys.stderr.flush()
    os._exit(status)
