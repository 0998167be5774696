"""The memory that a process lends to the pool, and how others on its host read that in place."""

import ctypes
import fcntl
import json
import logging
import mmap
import os
import secrets
import socket
import struct
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvrelay.errors import ConfigError
from kvrelay.pool.memory import HostMemory, Pinner, populate_soon

log = logging.getLogger(__name__)

_SCAN_SECONDS = 0.25
_ANSWER_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class Segment:
    """A memfd. It has no name in any file system, so it cannot be left behind, and only a process that is handed the
    descriptor can map it.
    """

    file: int
    size: int
    base: int
    """Where Mooncake mapped it. The master gives a page's place as an address in that mapping."""
    endpoint: str
    """What the master calls its owner when it says where a page is."""


def lend(library: Any, store: Any, size: int, protocol: str) -> Segment:
    size -= size % mmap.PAGESIZE
    name = f"kvrelay-segment-{secrets.token_hex(8)}"
    file = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.ftruncate(file, size)
    os.fchmod(file, 0o600)
    fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)  # or a reader's copy could die of SIGBUS
    if (code := store.mount_segment(f"/proc/self/fd/{file}", size, 0, protocol)["ret"]) != 0:
        raise ConfigError(f"Mooncake did not take the segment (error {code})")
    mappings = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    base = min(int(line.partition("-")[0], 16) for line in mappings if name in line)
    populate_soon(base, size)
    return Segment(file, size, base, _own_endpoint(library, store, name, range(base, base + size)))


def _own_endpoint(library: Any, store: Any, key: str, mapping: range) -> str:
    """Mooncake has no call for it. So store a marker, and take the endpoint if the marker is in our memory."""
    marker = ctypes.create_string_buffer(key.encode(), len(key))
    placement = library.ReplicateConfig()
    placement.preferred_segment = store.get_hostname()
    store.register_buffer(ctypes.addressof(marker), len(marker))
    store.batch_put_from([key], [ctypes.addressof(marker)], [len(marker)], placement)
    replicas = store.batch_get_replica_desc([key]).get(key, [])
    store.batch_remove([key], True)
    store.unregister_buffer(ctypes.addressof(marker))
    for replica in replicas:
        place = replica.get_memory_descriptor().buffer_descriptor
        if place.buffer_address in mapping and ctypes.string_at(place.buffer_address, len(marker)) == marker.raw:
            return str(place.transport_endpoint)
    return ""


def _prefix(master: str) -> str:
    # Only the port: one master has several names, and the endpoints tell pools apart anyway.
    return f"kvrelay-segment-v1/{os.getuid()}/{master.rpartition(':')[2]}/"


def _is_same_user(connection: socket.socket) -> bool:
    _, user, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.getuid())


class SegmentExporter:
    """Listens on an abstract Unix socket, and hands the segment's descriptor to processes of the same user.

    Such sockets can be listed, belong to one network namespace, and vanish with their process.
    """

    def __init__(self, master: str, segment: Segment) -> None:
        self._segment = segment
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(f"\0{_prefix(master)}{secrets.token_hex(8)}")
        self._socket.listen()
        self._thread = threading.Thread(target=self._serve, name="kvrelay-exporter", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._socket.shutdown(socket.SHUT_RDWR)
        self._thread.join(_ANSWER_SECONDS)  # it must not hand out the descriptor's number once that is reused
        self._socket.close()

    def _serve(self) -> None:
        message = json.dumps({"endpoint": self._segment.endpoint, "base": self._segment.base}).encode()
        while True:
            try:
                connection, _ = self._socket.accept()
            except OSError:
                return
            with connection, suppress(OSError):
                if _is_same_user(connection):
                    socket.send_fds(connection, [message], [self._segment.file])


@dataclass(frozen=True, slots=True)
class Mapping:
    endpoint: str
    base: int
    memory: HostMemory

    def address_of(self, owners_address: int, size: int) -> int | None:
        offset = owners_address - self.base
        return self.memory.address + offset if 0 <= offset <= self.memory.size - size else None


class LocalSegments:
    """The segments on this host. Reading one in place is ten times faster than a get.

    They are mapped ahead of need, because pinning one takes seconds.
    """

    def __init__(self, master: str, pinner: Pinner) -> None:
        self._prefix, self._pinner = _prefix(master), pinner
        self._by_exporter: dict[str, Mapping] = {}
        self.by_endpoint: dict[str, Mapping] = {}
        self._closed = threading.Event()
        self._is_serving = False
        self._scan()
        self._is_serving = True
        threading.Thread(target=self._watch, name="kvrelay-segments", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(_SCAN_SECONDS):
            self._scan()
        self._by_exporter, self.by_endpoint = {}, {}

    def _scan(self) -> None:
        """A dead owner's memory is freed when the last load that refers to its mapping has ended."""
        mappings = {exporter: self._by_exporter.get(exporter) or self._map(exporter) for exporter in self._exporters()}
        self._by_exporter = {exporter: mapping for exporter, mapping in mappings.items() if mapping}
        self.by_endpoint = {mapping.endpoint: mapping for mapping in self._by_exporter.values()}

    def _exporters(self) -> set[str]:
        try:
            sockets = Path("/proc/net/unix").read_text(errors="replace").split()
        except OSError:
            return set()
        return {name[1:] for name in sockets if name.startswith("@" + self._prefix)}

    def _map(self, exporter: str) -> Mapping | None:
        files: list[int] = []
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(_ANSWER_SECONDS)
                connection.connect("\0" + exporter)
                if not _is_same_user(connection):
                    return None
                message, files, _, _ = socket.recv_fds(connection, 1024, 1)
            owner = json.loads(message)
            memory = HostMemory(mmap.mmap(files[0], 0), self._pinner, is_serving=self._is_serving)
            return Mapping(owner["endpoint"], owner["base"], memory)
        except (OSError, ValueError, LookupError) as error:
            log.debug("cannot map %s, so its pages are read by a get: %s", exporter, error)
            return None
        finally:
            for file in files:
                os.close(file)
