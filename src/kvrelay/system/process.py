"""How the processes that a server starts begin and end."""

import gc
import logging
import os
import sys
from typing import NoReturn

from kvrelay.system.logs import configure_logging

_SWITCH_SECONDS = 0.00025
"""The default of 5 ms is most of a decode step, and beside a load a token has to wait that long several times."""
_OBJECTS_PER_COLLECTION = 20_000
"""A long hit makes several objects for each page, and at the default of 700 would be stopped a dozen times."""


def set_up_output(at_least: int = logging.DEBUG) -> None:
    configure_logging(at_least)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def tune_interpreter() -> None:
    """Once the model is loaded."""
    gc.collect()
    gc.freeze()  # a full collection over torch's and transformers' objects would stall every stream for a moment
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    sys.setswitchinterval(_SWITCH_SECONDS)


def exit_now(status: int) -> NoReturn:
    """A thread that is stuck in a collective or in the store would keep a normal exit waiting."""
    sys.stderr.flush()
    os._exit(status)
