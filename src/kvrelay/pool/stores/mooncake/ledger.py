"""The record that each member of a pool keeps in the run directory, for `mooncake-pool-report`."""

import logging
import os
import re
import socket
import threading
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, FiniteFloat

from kvrelay.errors import ConfigError
from kvrelay.pool.stores.mooncake.manifest import write_atomically

log = logging.getLogger(__name__)

RECORD_VERSION = 1
RECORD_PATTERN = "record-*.json"
HEARTBEAT_SECONDS = 1.0
_MAX_ENDPOINTS = 4096

Count = Annotated[int, Field(ge=0, lt=1 << 63)]


class Record(BaseModel, frozen=True):
    format_version: int = RECORD_VERSION
    host: str
    pid: int
    rank: int = 0
    role: Literal["both", "producer", "consumer", "capacity", "master"]
    master_server_address: str
    metrics_host: str | None = None
    """If None, the host of `master_server_address`."""
    metrics_port: Annotated[int, Field(ge=1, le=65535)] | None
    segment_name: str
    endpoint: str
    """Empty if it lends nothing."""
    segment_bytes: Count
    started_at: FiniteFloat
    updated_at: FiniteFloat
    """Unix time of the last heartbeat, so that a member that was killed has an end too."""
    stopped: bool = False
    page_bytes: Count = 0
    pages_written: dict[str, Count]
    """By the endpoint where they landed. Eviction does not lower it."""


def file_name(kind: str, segment_name: str) -> str:
    """Its own for each process, so that restarts and servers of one role can share a run directory."""
    return re.sub(r"[^\w.-]", "-", f"{kind}-{socket.gethostname()}-{os.getpid()}-{segment_name}") + ".json"


class Ledger:
    def __init__(self, run_dir: Path, **facts: object) -> None:
        now = time.time()
        whoami = {"host": socket.gethostname(), "pid": os.getpid(), "started_at": now, "updated_at": now}
        self._record = Record.model_validate({**whoami, "pages_written": {}, **facts})
        self._path = run_dir / file_name("record", self._record.segment_name)
        self._lock = threading.Lock()
        self._written: Counter[str] = Counter()
        self._closed = threading.Event()
        try:
            write_atomically(self._path, self._record)
        except OSError as error:
            raise ConfigError(f"cannot write to run_dir {run_dir}: {error.strerror}") from None
        self._thread = threading.Thread(target=self._beat, name="kvrelay-ledger", daemon=True)
        self._thread.start()

    def count(self, endpoints: Iterable[str]) -> None:
        with self._lock:
            for endpoint in endpoints:
                if endpoint in self._written or len(self._written) < _MAX_ENDPOINTS:
                    self._written[endpoint] += 1

    def close(self) -> None:
        self._closed.set()
        self._thread.join(HEARTBEAT_SECONDS)

    def _beat(self) -> None:
        stopped = False
        while not stopped:
            stopped = self._closed.wait(HEARTBEAT_SECONDS)
            with self._lock:
                news = {"updated_at": time.time(), "stopped": stopped, "pages_written": dict(self._written)}
            try:
                write_atomically(self._path, self._record.model_copy(update=news))
            except OSError as error:  # a full disk costs the report, not the server
                log.debug("cannot update %s: %s", self._path, error)
