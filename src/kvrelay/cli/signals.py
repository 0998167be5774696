"""Lets a command clean up, however it is asked to stop."""

from kvrelay.server.signals import handle_stop_signals


def interrupt_on_signals() -> None:
    """Raise `KeyboardInterrupt` at the first signal to stop. Later ones would cut the clean-up short."""
    interrupted = False

    def interrupt(number: int, frame: object) -> None:
        nonlocal interrupted
        if not interrupted:
            interrupted = True
            raise KeyboardInterrupt

    handle_stop_signals(interrupt)
