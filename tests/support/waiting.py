"""Waiting for another thread or process."""

import time


def eventually(condition, timeout_s=60, between=lambda: time.sleep(0.01)):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        between()
    return value
