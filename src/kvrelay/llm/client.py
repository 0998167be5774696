"""Sends requests to the engine, and routes its outputs back to whoever asked."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future

from kvrelay.config.settings import Settings
from kvrelay.config.sizes import MIB
from kvrelay.core.request import Failure, Output, Request
from kvrelay.core.stats import METRICS, Stats
from kvrelay.errors import ConfigError, EngineError, KvRelayError, OverloadedError, RequestError
from kvrelay.handoff.tickets import Signer
from kvrelay.llm.engine_link import EngineLink
from kvrelay.llm.messages import Abort, Died, Ready, ReleaseHandoff, ResetCache, Submit, Update

log = logging.getLogger(__name__)

START_TIMEOUT_S = 3600
MAX_UNSENT_BYTES = 256 * MIB

Deliver = Callable[[Output], None]
"""Takes one request's outputs, in order. Called on the reader's thread, so it must not block."""


class EngineClient:
    """Safe to use from any thread. Every request that is not aborted gets a last token or a `Failure`."""

    def __init__(self, settings: Settings, log_level: str) -> None:
        self.stats = Stats("none" if settings.kv_connector_config is None else "ok", {})
        """At least as new as any output delivered."""
        self.stop_reason: str | None = None
        """Why requests are no longer taken."""
        self._hands_off = settings.cache_transceiver_config is not None
        self._ready: Future[Ready] = Future()
        self._open: dict[int, Deliver] = {}
        self._lock = threading.RLock()
        self._link = EngineLink(settings, log_level)
        self._reader = threading.Thread(target=self._read, name="kvrelay-reader", daemon=True)
        self._reader.start()

    def wait_ready(self) -> Ready:
        try:
            return self._ready.result(START_TIMEOUT_S)
        except TimeoutError:
            raise EngineError(f"the engine did not start within {START_TIMEOUT_S} s") from None

    def submit(self, request: Request, deliver: Deliver) -> None:
        with self._lock:
            self._require_running()
            self._link.send(Submit.of(request))
            self._open[request.id] = deliver

    def abort(self, request_id: int) -> None:
        """Drop a request, unless it has ended already."""
        with self._lock:
            if self._open.pop(request_id, None):
                self._link.send(Abort(request_id))

    def release_handoff(self, ticket: str) -> None:
        """Let go of the pages that are held under `ticket`, if they still are. Raises if it is forged."""
        if not self._hands_off:
            raise RequestError("disaggregated_params", "this server has no cache_transceiver_config")
        Signer().claim(ticket)
        self._require_running()
        self._link.send(ReleaseHandoff(ticket))

    def reset_prefix_cache(self) -> None:
        """Takes effect before any request that is submitted later."""
        self._require_running()
        self._link.send(ResetCache())

    def metrics(self) -> dict[str, float]:
        return dict.fromkeys(METRICS, 0.0) | self.stats.values

    def end_requests(self, reason: str) -> None:
        """Fail every open request, and refuse new ones."""
        with self._lock:
            self.stop_reason = self.stop_reason or reason
            for request_id, deliver in list(self._open.items()):
                self.abort(request_id)
                deliver(Failure(request_id, "engine", self.stop_reason))

    def close(self) -> None:
        self.end_requests("the engine was shut down")
        self._link.stop(started=self._ready.done())
        self._reader.join(timeout=5)
        self._link.close()

    def _require_running(self) -> None:
        if self.stop_reason:
            raise EngineError(self.stop_reason)
        if self._link.unsent_bytes > MAX_UNSENT_BYTES:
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
        for event in self._link.events():
            match event:
                case Ready():
                    self._ready.set_result(event)
                case Update():
                    self._apply(event)
                case Died():
                    return ConfigError(event.message) if event.bad_config else EngineError(event.message)
        return EngineError(self._link.describe_exit())

    def _apply(self, update: Update) -> None:
        self.stats = update.stats
        with self._lock:
            for token in update.tokens:
                self._route(token, is_last=token.finish_reason is not None)
            for failure in update.failures:
                self._route(failure, is_last=True)

    def _route(self, output: Output, *, is_last: bool) -> None:
        find = self._open.pop if is_last else self._open.get
        if deliver := find(output.request_id, None):  # tokens may still arrive after an abort
            deliver(output)
