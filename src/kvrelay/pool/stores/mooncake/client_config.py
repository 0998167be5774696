"""Works out one client's Mooncake config, from the settings, the manifest and the environment."""

import logging
import os
import secrets
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from kvrelay.errors import ConfigError
from kvrelay.pool.config import MooncakeStoreConfig, Protocol
from kvrelay.pool.stores.mooncake.manifest import Manifest, read_manifest
from kvrelay.system.files import expand_user, read_mapping
from kvrelay.system.memory import available_memory
from kvrelay.system.network import is_host_and_port, split_address
from kvrelay.system.section import Size, explain
from kvrelay.system.sizes import GIB, MIB, format_size

log = logging.getLogger(__name__)

CONFIG_VARIABLE = "MOONCAKE_CONFIG_PATH"
MIN_SEGMENT_BYTES = MIB
_AUTO_SHARE, _AUTO_MAX_BYTES = 1 / 16, 16 * GIB
_AFFORDABLE_SHARE = 0.8
_PROGRESS_SECONDS = 5.0


class ClientConfig(BaseModel, frozen=True):
    """The keys of a file named by MOONCAKE_CONFIG_PATH."""

    master_server_address: str
    metadata_server: str
    protocol: Protocol
    device_name: str
    global_segment_size: Size
    local_buffer_size: Size
    local_hostname: str

    @property
    def host(self) -> str:
        return self.local_hostname.partition(":")[0]


def wait_for_master(config: MooncakeStoreConfig) -> Manifest:
    """Servers and the master may start in any order. A manifest may be stale, so it is read again each time."""
    inherited = _inherited()
    began = time.monotonic()
    next_report = began
    while True:
        manifest = _current_manifest(config.pool, inherited.get("master_server_address"))
        if manifest and is_listening(manifest.master_server_address):
            return manifest
        awaited = f"the master at {manifest.master_server_address}" if manifest else f"the manifest {config.pool}"
        now = time.monotonic()
        if now - began > config.master_timeout:
            raise ConfigError(
                f"gave up waiting for {awaited} after {config.master_timeout:g} s (master_timeout); "
                "is `kvrelay mooncake-master` running?"
            )
        if now >= next_report:
            log.warning("waiting for %s (%.0f of %g s)", awaited, now - began, config.master_timeout)
            next_report = now + _PROGRESS_SECONDS
        time.sleep(0.1)


def render(config: MooncakeStoreConfig, manifest: Manifest, *, inherit: bool = True) -> ClientConfig:
    own = {
        "master_server_address": manifest.master_server_address,
        "metadata_server": manifest.metadata_server,
        "protocol": config.protocol or manifest.protocol,
        "device_name": config.device_name or "",
        "global_segment_size": _auto_segment_bytes() if config.segment_size == "auto" else config.segment_size,
        "local_buffer_size": 0,
        "local_hostname": config.local_hostname or _address_towards(manifest.master_server_address),
    }
    try:
        client = ClientConfig.model_validate(own | (_inherited() if inherit else {}))
    except ValidationError as error:
        raise ConfigError(f"{CONFIG_VARIABLE}: {explain(error)}") from None
    if inherit and os.environ.get(CONFIG_VARIABLE):
        changes = [f"{key} {own[key]!r} -> {value!r}" for key, value in client if value != own[key]]
        master = f"master {client.master_server_address}"
        log.warning("%s wins over the settings: %s", CONFIG_VARIABLE, ", ".join([master, *changes]))
    _check_segment(client.global_segment_size)
    devices = devices_for(client.protocol, client.device_name)
    return client.model_copy(update={"device_name": devices, "local_hostname": _unique(_reachable_host(client))})


def is_listening(address: str) -> bool:
    try:
        socket.create_connection(_split(address), timeout=1).close()
    except OSError:
        return False
    return True


def devices_for(protocol: Protocol, named: str | None) -> str:
    return named or (",".join(rdma_devices()) if protocol == "rdma" else "")


def rdma_devices(root: Path = Path("/sys/class/infiniband")) -> list[str]:
    states = root.glob("*/ports/*/state")
    devices = sorted({state.parents[2].name for state in states if "ACTIVE" in state.read_text()})
    if not devices:
        raise ConfigError(f"protocol is rdma, but no device in {root} has an active port; set device_name, or use tcp")
    return devices


def _inherited() -> dict[str, Any]:
    path = os.environ.get(CONFIG_VARIABLE)
    data = read_mapping(Path(path)) if path else {}
    return {key: value for key, value in data.items() if key in ClientConfig.model_fields and value is not None}


def _current_manifest(pool: str | None, inherited_master: object) -> Manifest | None:
    master = str(inherited_master) if inherited_master else pool if pool and is_host_and_port(pool) else None
    path = expand_user(pool.removeprefix("file://")) if pool and not is_host_and_port(pool) else None
    if path and path.exists():
        manifest = read_manifest(path)
        return manifest.model_copy(update={"master_server_address": master}) if master else manifest
    if not path and not master:
        raise ConfigError(f"mooncake-store needs mooncake_store.pool, or master_server_address in {CONFIG_VARIABLE}")
    return Manifest(master_server_address=master) if master else None


def _split(address: str) -> tuple[str, int]:
    with suppress(ValueError):
        host, port = split_address(address)
        if port is not None and is_host_and_port(address):
            return host, port
    raise ConfigError(f"the master's address {address!r} is not HOST:PORT")


def _address_towards(master: str) -> str:
    """Our address on the route to the master is the one that its other clients can reach. Nothing is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect(_split(master))
        return str(probe.getsockname()[0])


def _reachable_host(client: ClientConfig) -> str:
    """Debian resolves a host's own name to 127.0.1.1. Listening there would shut out the hosts that know it by name."""
    with suppress(OSError, UnicodeError):  # a name that does not resolve is refused when it is listened on
        address = socket.gethostbyname(client.host)
        if address.startswith("127.") and client.host not in (address, "localhost"):
            return _address_towards(client.master_server_address)
    return client.host


def _unique(host: str) -> str:
    """The port only names the segment, so clients that share a config file each get their own."""
    return f"{host}:{20000 + secrets.randbelow(45000)}"


def _auto_segment_bytes() -> int:
    return min(_AUTO_MAX_BYTES, int(available_memory() * _AUTO_SHARE) // MIB * MIB)


def _check_segment(size: int) -> None:
    affordable = int(available_memory() * _AFFORDABLE_SHARE) // MIB
    if size > affordable * MIB:
        raise ConfigError(
            f"a segment of {format_size(size)} is more than this host and its cgroup can spare; "
            f"a segment_size of up to {affordable}MiB fits"
        )
    if 0 < size < MIN_SEGMENT_BYTES:
        raise ConfigError(f"segment_size {size} is in bytes; give 0, or at least {format_size(MIN_SEGMENT_BYTES)}")
