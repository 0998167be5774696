"""The engine's process, whose first message is the settings as JSON. Its one argument is its socket."""

import logging
import math
import os
import selectors
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NoReturn

from kvrelay.config.settings import Settings
from kvrelay.core.messages import Command, Died, Event, Stop, decode_command, encode
from kvrelay.core.stats import Stats
from kvrelay.engine.commands import Commandable, dispatch, take_update
from kvrelay.errors import ConfigError, KvRelayError
from kvrelay.system.process import exit_now, set_up_output, tune_interpreter

log = logging.getLogger("kvrelay.engine")

DRAIN_SECONDS = 10.0
_CLIENT_MARGIN_SECONDS = 5.0
"""Beyond `shutdown_timeout`, for the client to end its requests and say stop."""
_BUSY_POLL_SECONDS = 0.001
"""While a transfer or a lookup is all there is to wait for."""
_IDLE_POLL_SECONDS = 0.1
_MAX_COMMANDS_PER_STEP = 1024
_sending = threading.Lock()


class WakeupSocket:
    """Readable from the first `wake` until `clear`."""

    def __init__(self) -> None:
        self._inside, self._outside = socket.socketpair()
        for end in (self._inside, self._outside):
            end.setblocking(False)

    def fileno(self) -> int:
        return self._inside.fileno()

    def wake(self) -> None:
        with suppress(BlockingIOError):  # it is full of earlier wake-ups
            self._outside.send(b"\0")

    def clear(self) -> None:
        with suppress(BlockingIOError):
            self._inside.recv(4096)


class EngineLoop:
    def __init__(self, engine: Commandable, connection: Connection, wakeup: WakeupSocket) -> None:
        self._engine, self._connection, self._wakeup = engine, connection, wakeup
        self._selector = selectors.PollSelector()  # `Connection.poll` builds one on every call
        for source in (connection, wakeup):
            self._selector.register(source, selectors.EVENT_READ)
        self._stops_at = math.inf
        self._sent: Stats | None = None

    def stop(self, after_seconds: float = 0) -> None:
        self._stops_at = min(self._stops_at, time.monotonic() + after_seconds)

    @property
    def _is_stopping(self) -> bool:
        return time.monotonic() >= self._stops_at

    def run(self) -> None:
        wait = 0.0
        while not self._is_stopping:
            self._take_commands(wait)
            progressed = self._engine.step()
            # Asked before the figures are sent, so that the last ones sent are those of the idle engine.
            wait = 0 if progressed else _IDLE_POLL_SECONDS if self._engine.is_idle else _BUSY_POLL_SECONDS
            self._send_update()
        self._drain()

    def _take_commands(self, wait: float) -> None:
        for _ in range(_MAX_COMMANDS_PER_STEP):
            if self._is_stopping or not self._has_command(wait):
                return
            wait = 0
            command = _receive(self._connection)
            self.stop() if isinstance(command, Stop) else dispatch(self._engine, command)

    def _has_command(self, wait: float) -> bool:
        ready = [key.fileobj for key, _ in self._selector.select(wait)]
        if self._wakeup in ready:
            self._wakeup.clear()
        return self._connection in ready

    def _send_update(self) -> None:
        update = take_update(self._engine)
        has_news = update.tokens or update.failures or update.answers or update.changes or update.adapter_answers
        if has_news or update.stats != self._sent:
            _send(self._connection, update)
            self._sent = update.stats

    def _drain(self) -> None:
        self._engine.abort_all()
        deadline = time.monotonic() + DRAIN_SECONDS
        while not self._engine.is_idle and time.monotonic() < deadline:
            if not self._engine.step():
                time.sleep(_BUSY_POLL_SECONDS)
        if not self._engine.is_idle:
            log.warning(
                "stopping after %.0f s, with pages that the pool or a generation server has not taken", DRAIN_SECONDS
            )
        self._engine.shutdown()


def _receive(connection: Connection) -> Command:
    try:
        command: Command = decode_command(connection.recv_bytes())
    except (EOFError, OSError):  # the client is gone
        return Stop()
    return command


def _send(connection: Connection, event: Event) -> None:
    with _sending, suppress(OSError):  # the next receive will notice
        connection.send_bytes(encode(event))


def _exit_if_told_to(connection: Connection, is_ready: threading.Event) -> None:
    """Before the engine is ready, a client has nothing to say but stop, and there is nothing to save."""
    while not is_ready.is_set():
        if connection.poll(_IDLE_POLL_SECONDS) and not is_ready.is_set():
            os._exit(0)


def _serve(connection: Connection) -> None:
    settings = Settings.model_validate_json(connection.recv_bytes())
    is_ready = threading.Event()
    threading.Thread(target=_exit_if_told_to, args=(connection, is_ready), daemon=True).start()
    from kvrelay.engine.runtime.build import build_engine  # seconds of imports, during which a stop is already heard

    wakeup = WakeupSocket()
    engine, ready = build_engine(settings, lambda error: _die(connection, error), wakeup.wake)
    loop = EngineLoop(engine, connection, wakeup)
    # systemd and Slurm signal every process of a server at once, and its running replies still need the engine.
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: loop.stop(settings.shutdown_timeout + _CLIENT_MARGIN_SECONDS))
    tune_interpreter()
    is_ready.set()
    _send(connection, ready)
    loop.run()


def _die(connection: Connection, error: Exception) -> NoReturn:
    """From any thread."""
    message = str(error) if isinstance(error, KvRelayError) else f"{type(error).__name__}: {error}"
    _send(connection, Died(message, bad_config=isinstance(error, ConfigError)))
    exit_now(1)


def main() -> None:
    connection = Connection(int(sys.argv[1]))
    try:
        set_up_output()
        _serve(connection)
    except Exception as error:
        if not isinstance(error, KvRelayError):
            log.exception("the engine failed")
        _die(connection, error)
    exit_now(0)


if __name__ == "__main__":
    main()
