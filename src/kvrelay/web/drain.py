"""What lies between a signal to stop and the exit: new work is refused, and running replies go on to their ends."""

import logging
import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kvrelay.errors import KvRelayError

log = logging.getLogger(__name__)

STOP_REASON = "the server is shutting down"


class StoppingError(KvRelayError):
    """Another server may take the request."""


class Drain:
    """Counts open work, on the event loop. `end_requests` fails what is left after `timeout_s`, or a second Ctrl-C."""

    def __init__(self, timeout_s: float, end_requests: Callable[[], None]) -> None:
        self._timeout_s = timeout_s
        self._end_requests = end_requests
        self._deadline = math.inf
        self._open = 0
        self._has_logged = False

    @property
    def is_stopping(self) -> bool:
        return self._deadline < math.inf

    def on_signal(self, number: int, frame: object) -> None:
        """Only notes it, since a handler may interrupt any code."""
        if not self.is_stopping:
            self._deadline = time.monotonic() + self._timeout_s
        elif number == signal.SIGINT:
            self._deadline = -math.inf

    @contextmanager
    def admit(self) -> Iterator[None]:
        if self.is_stopping:
            raise StoppingError(STOP_REASON)
        self._open += 1
        try:
            yield
        finally:
            self._open -= 1

    def poll(self) -> bool:
        """Whether it is time to close the port. Call it several times a second."""
        if not self.is_stopping:
            return False
        if not self._has_logged:
            self._has_logged = True
            waiting = f": open requests ({self._open}) have {self._timeout_s:g} s to finish; Ctrl-C ends them now"
            log.info("stopping%s", waiting if self._open else "")
        if self._open and time.monotonic() < self._deadline:
            return False
        self._end_requests()
        return True
