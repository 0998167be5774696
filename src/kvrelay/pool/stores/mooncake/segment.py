"""The memory that this process lends to the pool.

It is a memfd: it has no name in any file system, so it cannot be left behind, and only a process that is handed
the descriptor can map it.
"""

import ctypes
import fcntl
import mmap
import os
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvrelay.errors import ConfigError
from kvrelay.pool.memory import populate_soon


@dataclass(frozen=True, slots=True)
class Segment:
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
