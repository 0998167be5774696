"""Starts the engine's process, sends it requests, and routes its outputs back to whoever asked."""

import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from queue import SimpleQueue

from kvrelay.config.settings import Settings
from kvrelay.core.messages import (
    Abort,
    AdapterAnswer,
    Command,
    Died,
    Event,
    FindBusySlots,
    NameAdapters,
    Ready,
    ReleaseHandoff,
    ResetCache,
    Steer,
    Stop,
    Submit,
    Update,
    WriteAdapter,
    decode_event,
    encode,
)
from kvrelay.core.request import Failure, Output, Request
from kvrelay.core.stats import METRICS, Stats
from kvrelay.core.steering import Steered, Steering
from kvrelay.core.tickets import Signer
from kvrelay.errors import ConfigError, EngineError, KvRelayError, OverloadedError, RequestError
from kvrelay.frontend.events.log import EventLog
from kvrelay.frontend.loop_calls import one_wakeup
from kvrelay.system.sizes import MIB

log = logging.getLogger(__name__)

EXIT_TIMEOUT_S = 15
"""The engine's own deadline for its saves, and time to exit."""
START_TIMEOUT_S = 3600
MAX_UNSENT_BYTES = 256 * MIB

Deliver = Callable[[Output], None]
"""Takes one request's outputs, in order. Called on the reader's thread, so it must not block."""


@dataclass(frozen=True, slots=True)
class _RankCall:
    id: int
    ranks: int
    answers: list[AdapterAnswer] = field(default_factory=list)
    result: Future[list[AdapterAnswer]] = field(default_factory=Future)


class EngineClient:
    """Safe to use from any thread. Every request that is not aborted gets a last token or a `Failure`."""

    def __init__(self, settings: Settings, log_level: str, events: EventLog | None = None) -> None:
        self.stats = Stats("none" if settings.kv_connector_config is None else "ok", {})
        """At least as new as any output delivered."""
        self.stop_reason: str | None = None
        """Why requests are no longer taken."""
        self._events = events
        self._hands_off = settings.cache_transceiver_config is not None
        self._ready: Future[Ready] = Future()
        self._open: dict[int, Deliver] = {}
        self._calls: dict[int, Future[Steered]] = {}
        self._rank_call: _RankCall | None = None
        self._lock = threading.RLock()
        self._engine = _EngineProcess(settings, log_level)
        self._reader = threading.Thread(target=self._read, name="kvrelay-reader", daemon=True)
        self._reader.start()

    def wait_ready(self) -> Ready:
        try:
            return self._ready.result(START_TIMEOUT_S)
        except TimeoutError:
            raise EngineError(f"the engine did not start within {START_TIMEOUT_S} s") from None

    def submit(self, request: Request, deliver: Deliver) -> None:
        with self._lock:
            self.require_running()
            self._engine.send(Submit.of(request))
            self._open[request.id] = deliver

    def steer(self, request: Request, steering: Steering) -> Future[Steered]:
        with self._lock:
            self.require_running()
            self._engine.send(Steer(Submit.of(request), steering))
            answer = self._calls[request.id] = Future()
            answer.set_running_or_notify_cancel()  # it has been sent, and cannot be recalled
            return answer

    def ask_ranks(self, command: FindBusySlots | WriteAdapter, ranks: int) -> Future[list[AdapterAnswer]]:
        """Done when so many have answered. A new call gives up the one before it."""
        with self._lock:
            self.require_running()
            self._engine.send(command)
            self._rank_call = _RankCall(command.call_id, ranks)
            return self._rank_call.result

    def name_adapters(self, command: NameAdapters) -> None:
        self.require_running()
        self._engine.send(command)

    def abort(self, request_id: int) -> None:
        """Drop a request, unless it has ended already."""
        with self._lock:
            if self._open.pop(request_id, None):
                self._engine.send(Abort(request_id))

    def release_handoff(self, ticket: str) -> None:
        """Let go of the pages that are held under `ticket`, if they still are. Raises if it is forged."""
        if not self._hands_off:
            raise RequestError("disaggregated_params", "this server has no cache_transceiver_config")
        Signer().claim(ticket)
        self.require_running()
        self._engine.send(ReleaseHandoff(ticket))

    def reset_prefix_cache(self) -> None:
        """Takes effect before any request that is submitted later."""
        self.require_running()
        self._engine.send(ResetCache())

    def metrics(self) -> dict[str, float]:
        return dict.fromkeys(METRICS, 0.0) | self.stats.values

    def end_requests(self, reason: str) -> None:
        """Fail every open request, and refuse new ones."""
        with self._lock:
            self.stop_reason = self.stop_reason or reason
            for request_id, deliver in list(self._open.items()):
                self.abort(request_id)
                deliver(Failure(request_id, "engine", self.stop_reason))
            while self._calls:
                self._calls.popitem()[1].set_exception(EngineError(self.stop_reason))
            if self._rank_call:
                self._rank_call.result.set_exception(EngineError(self.stop_reason))
                self._rank_call = None

    def close(self) -> None:
        self.end_requests("the engine was shut down")
        self._engine.stop(started=self._ready.done())
        self._reader.join(timeout=5)
        self._engine.close()

    def require_running(self) -> None:
        if self.stop_reason:
            raise EngineError(self.stop_reason)
        if self._engine.unsent_bytes > MAX_UNSENT_BYTES:
            raise OverloadedError("the engine is behind with reading requests; try again later")

    def _read(self) -> None:
        try:
            error = self._dispatch_events()
        except Exception as bug:  # with no reader, every request would hang
            log.exception("cannot handle a message from the engine")
            error = EngineError(f"cannot handle a message from the engine: {bug}")
        self.end_requests(str(error))
        if not self._ready.done():
            self._ready.set_exception(error)

    def _dispatch_events(self) -> KvRelayError:
        """Returns what ended the engine."""
        for event in self._engine.events():
            match event:
                case Ready():
                    self._ready.set_result(event)
                case Update():
                    self._apply(event)
                case Died():
                    return ConfigError(event.message) if event.bad_config else EngineError(event.message)
        return EngineError(self._engine.describe_exit())

    def _apply(self, update: Update) -> None:
        self.stats = update.stats
        if self._events:
            for changes in update.changes:
                self._events.add(changes)
        with self._lock, one_wakeup():
            for token in update.tokens:
                self._route(token, is_last=token.finish_reason is not None)
            for failure in update.failures:
                self._route(failure, is_last=True)
            for answer in update.answers:
                if call := self._calls.pop(answer.request_id, None):
                    call.set_result(answer)
            for adapter_answer in update.adapter_answers:
                self._hear_rank(adapter_answer)

    def _hear_rank(self, answer: AdapterAnswer) -> None:
        if (call := self._rank_call) and call.id == answer.call_id:
            call.answers.append(answer)
            if len(call.answers) == call.ranks:
                self._rank_call = None
                call.result.set_result(call.answers)

    def _route(self, output: Output, *, is_last: bool) -> None:
        find = self._open.pop if is_last else self._open.get
        if deliver := find(output.request_id, None):  # tokens may still arrive after an abort
            deliver(output)


class _EngineProcess:
    """The process and the socket to it. Any thread may `send`; one thread must keep reading `events`."""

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
            [sys.executable, "-m", "kvrelay.engine.runtime.engine_process", str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            env={"KVRELAY_LOG_LEVEL": log_level, **os.environ},
            start_new_session=True,  # Ctrl-C reaches us alone, and we choose when the engine stops
        )
        return process, Connection(ours.detach())
