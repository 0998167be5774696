"""The signals that stop a command, and how it lives through them long enough to clean up."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType


def handle_stop_signals(handler: Callable[[int, FrameType | None], None]) -> None:
    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGTERM, handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, handler)


def interrupt_on_signals() -> None:
    """Raise `KeyboardInterrupt` at the first signal to stop. Later ones would cut the clean-up short."""
    interrupted = False

    def interrupt(number: int, frame: object) -> None:
        nonlocal interrupted
        if not interrupted:
            interrupted = True
            raise KeyboardInterrupt

    handle_stop_signals(interrupt)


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
