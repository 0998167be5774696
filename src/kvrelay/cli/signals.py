"""Lets a command clean up, however it is asked to stop."""

import signal


def interrupt_on_signals() -> None:
    """Raise `KeyboardInterrupt` at the first signal to stop. Later ones would cut the clean-up short."""
    interrupted = False

    def interrupt(number: int, frame: object) -> None:
        nonlocal interrupted
        if not interrupted:
            interrupted = True
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    signal.signal(signal.SIGTERM, interrupt)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, interrupt)
