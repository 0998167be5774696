"""Calls into an event loop from another thread, with one wake-up for many calls.

A wake-up is a system call that gives up the GIL. One for each token would cost more than all else that is done with it.
"""

import threading
from asyncio import AbstractEventLoop
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

Call = tuple[Callable[..., None], tuple[Any, ...]]


class _Gathered(threading.local):
    calls: defaultdict[AbstractEventLoop, list[Call]] | None = None


_gathered = _Gathered()


def call_in_loop(loop: AbstractEventLoop, function: Callable[..., None], *arguments: Any) -> None:
    """Like `call_soon_threadsafe`. Within `one_wakeup`, the loop hears of it when that ends."""
    if (calls := _gathered.calls) is None:
        _hand_over(loop, [(function, arguments)])
    else:
        calls[loop].append((function, arguments))


@contextmanager
def one_wakeup() -> Iterator[None]:
    calls = _gathered.calls = defaultdict(list)
    try:
        yield
    finally:
        _gathered.calls = None
        for loop, its_calls in calls.items():
            _hand_over(loop, its_calls)


def _hand_over(loop: AbstractEventLoop, calls: list[Call]) -> None:
    with suppress(RuntimeError):  # the loop has closed, on the way out
        loop.call_soon_threadsafe(_make, loop, calls)


def _make(loop: AbstractEventLoop, calls: list[Call]) -> None:
    for function, arguments in calls:
        try:
            function(*arguments)
        except Exception as error:  # the others are other requests'
            loop.call_exception_handler({"message": f"{function!r} failed", "exception": error})
