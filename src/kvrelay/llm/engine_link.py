"""The engine's process, and the socket that leads to it."""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue

from kvrelay.config.settings import Settings
from kvrelay.llm.messages import Command, Event, Stop, decode_event, encode

EXIT_TIMEOUT_S = 15
"""The engine's own deadline for its saves, and time to exit."""


class EngineLink:
    """Starts the engine. Any thread may `send`; one thread must keep reading `events`."""

    def __init__(self, settings: Settings, log_level: str) -> None:
        self._process, self._connection = _spawn(log_level)
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._lock = threading.Lock()
        self.unsent_bytes = 0
        # The engine reads only between steps, so a large write can block for a whole step.
        self._writer = threading.Thread(target=self._write, name="kvrelay-writer", daemon=True)
        self._writer.start()
        self._post(settings.model_dump_json().encode())

    def send(self, command: Command) -> None:
        """Queue a command. Never blocks: a caller that can send without end must watch `unsent_bytes`."""
        self._post(encode(command))

    def events(self) -> Iterator[Event]:
        """What the engine says, until it is gone."""
        with suppress(EOFError, OSError):
            # A forked child of a dead engine may hold the socket open, so the process is watched too.
            while (readable := self._connection.poll(1)) or self._process.poll() is None:
                if readable:
                    yield decode_event(self._connection.recv_bytes())

    def describe_exit(self) -> str:
        try:
            code = self._process.wait(timeout=2)
        except subprocess.TimeoutExpired:
            return "the engine closed its connection"
        if code < 0:
            return f"the engine was ended by signal {-code} ({signal.strsignal(-code)})"
        return f"the engine exited with code {code}"

    def stop(self, *, started: bool) -> None:
        """Let the engine store what it has computed, and kill it if it overstays."""
        self.send(Stop())
        self._outbox.put(None)
        if not started:
            self._process.terminate()  # it reads no commands while it loads
        try:
            self._process.wait(EXIT_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait(EXIT_TIMEOUT_S)

    def close(self) -> None:
        """Call after `stop`, once `events` has ended."""
        self._writer.join(timeout=2)
        self._connection.close()

    def _post(self, data: bytes) -> None:
        with self._lock:
            self.unsent_bytes += len(data)
        self._outbox.put(data)

    def _write(self) -> None:
        with suppress(OSError):  # the reader reports the engine's death
            while (data := self._outbox.get()) is not None:
                self._connection.send_bytes(data)
                with self._lock:
                    self.unsent_bytes -= len(data)


def _spawn(log_level: str) -> tuple[subprocess.Popen[bytes], Connection]:
    ours, theirs = socket.socketpair()
    with ours, theirs:
        for end in (ours, theirs):
            end.setblocking(True)  # whatever default timeout the host program has set
        process = subprocess.Popen(
            [sys.executable, "-m", "kvrelay.llm.engine_process", str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            env={"KVRELAY_LOG_LEVEL": log_level, **os.environ},
            start_new_session=True,  # Ctrl-C reaches us alone, and we choose when the engine stops
        )
        return process, Connection(ours.detach())
