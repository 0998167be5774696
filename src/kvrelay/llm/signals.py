"""Keeps Ctrl-C from falling between starting a process and arranging its end."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Run the handlers of stop signals only once the block is over. A signal mask would pass to the child."""
    arrived: list[int] = []
    try:
        with ExitStack() as restore:
            for number in _handled_here():
                handler = signal.signal(number, lambda number, frame: arrived.append(number))
                restore.callback(signal.signal, number, handler)
            yield
    finally:
        for number in arrived:
            signal.raise_signal(number)


def _handled_here() -> list[int]:
    if threading.current_thread() is not threading.main_thread():
        return []
    return [number for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if callable(signal.getsignal(number))]
