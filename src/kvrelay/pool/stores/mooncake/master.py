"""Runs Mooncake's master, and publishes the manifest for as long as it is up."""

import ctypes
import logging
import signal
import socket
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from kvrelay.errors import ConfigError, KvRelayError
from kvrelay.pool.config import MooncakeStoreConfig, Protocol
from kvrelay.pool.stores.mooncake.client_config import is_listening, render
from kvrelay.pool.stores.mooncake.ledger import Ledger
from kvrelay.pool.stores.mooncake.library import master_binary
from kvrelay.pool.stores.mooncake.manifest import Manifest, read_manifest, write_atomically
from kvrelay.pool.stores.mooncake.member import Member

log = logging.getLogger(__name__)

LEASE_MS = 1000
"""Mooncake evicts nothing that is leased, so its default of 10 s lets a busy pool refuse every put."""
_START_SECONDS = 30.0
_STOP_SECONDS = 5.0
_PR_SET_PDEATHSIG = 1
_LOG_LINES = 15


@dataclass(frozen=True, slots=True)
class MasterOptions:
    pool_file: Path
    host: str
    rpc_port: int
    metrics_port: int
    protocol: Protocol
    namespace: str | None
    eviction_ratio: float
    run_dir: Path | None
    segment_size: int
    metrics_host: str = "127.0.0.1"
    """Apart from `host`, since that port has routes that remove pages and no server needs it."""


def run_master(options: MasterOptions, should_stop: Callable[[], object]) -> None:
    """Returns once it should stop. Raises if the master dies, so that whatever started us can tell."""
    _check_vacant(options)
    host = _own_address() if options.host == "0.0.0.0" else options.host
    manifest = Manifest(
        master_server_address=f"{host}:{options.rpc_port}",
        protocol=options.protocol,
        namespace=options.namespace,
        eviction_ratio=options.eviction_ratio,
        metrics_host=host if options.metrics_host == "0.0.0.0" else options.metrics_host,
        metrics_port=options.metrics_port,
    )
    with ExitStack() as stack:
        process = _MasterProcess(options)
        stack.callback(process.stop)
        process.wait_until_listening(manifest.master_server_address, f"{manifest.metrics_host}:{options.metrics_port}")
        manifest = _join(options, manifest, stack)
        stack.enter_context(_published(options.pool_file, manifest))
        log.info("the master is at %s; manifest: %s", manifest.master_server_address, options.pool_file)
        while not should_stop():
            process.check_alive()
            time.sleep(0.1)


class _MasterProcess:
    def __init__(self, options: MasterOptions) -> None:
        flags = {
            "rpc_address": options.host,
            "rpc_port": options.rpc_port,
            "metrics_host": options.metrics_host,
            "metrics_port": options.metrics_port,
            "eviction_ratio": options.eviction_ratio,
            "default_kv_lease_ttl": LEASE_MS,
            "minloglevel": 1,
        }
        prctl = ctypes.CDLL(None).prctl
        self._process = subprocess.Popen(
            [master_binary(), *(f"--{name}={value}" for name, value in flags.items())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),  # it must not outlive a killed supervisor
        )
        self._last_lines: deque[str] = deque(maxlen=_LOG_LINES)
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    def wait_until_listening(self, *addresses: str) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not all(map(is_listening, addresses)):
            self.check_alive()
            if time.monotonic() > deadline:
                raise KvRelayError(f"Mooncake's master did not listen within {_START_SECONDS:.0f} s")
            time.sleep(0.05)

    def check_alive(self) -> None:
        if (code := self._process.poll()) is not None:
            self._reader.join(1)
            raise KvRelayError("\n".join([f"Mooncake's master exited with status {code}", *self._last_lines]))

    def stop(self) -> None:
        self._process.terminate()
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _read_log(self) -> None:
        for line in self._process.stdout or ():
            self._last_lines.append(line.rstrip())
            log.debug("mooncake_master: %s", line.rstrip())


def _own_address() -> str:
    """A wildcard is an address to listen on, but not one that another host can connect to."""
    name = socket.gethostname()
    try:
        address = socket.gethostbyname(name)
    except OSError:
        raise ConfigError(f"this host's name, {name}, has no address; give --host one that servers can reach") from None
    if address.startswith("127."):
        log.warning("%s resolves to %s, so only this host can use the manifest; give --host an address", name, address)
    return address


def _check_vacant(options: MasterOptions) -> None:
    """Or we would take another master's answer for ours, or overwrite a file that is not ours."""
    for flags, host, port in (
        ("--host, --rpc-port", options.host, options.rpc_port),
        ("--metrics-host, --metrics-port", options.metrics_host, options.metrics_port),
    ):
        if not host:  # as from a variable that is not set, and it would mean every interface
            raise ConfigError(f"the address to listen on is empty ({flags})")
        try:
            socket.create_server((host, port)).close()
        except OSError as error:
            raise ConfigError(f"cannot listen on {host}:{port} ({flags}): {error.strerror}") from None
    if options.pool_file.exists() and options.pool_file.stat().st_size:
        other = read_manifest(options.pool_file).master_server_address
        if is_listening(other):
            raise ConfigError(f"{options.pool_file} belongs to the master that is running at {other}")


def _join(options: MasterOptions, manifest: Manifest, stack: ExitStack) -> Manifest:
    """Lend memory and keep a record, if asked to."""
    facts = {"role": "master", "metrics_host": manifest.metrics_host, "metrics_port": options.metrics_port}
    if options.segment_size:
        config = render(MooncakeStoreConfig(segment_size=options.segment_size), manifest, inherit=False)
        # The same name after a restart, since running servers do not read the manifest again.
        member = Member(config.model_copy(update={"local_hostname": manifest.master_server_address}))
        stack.callback(member.close, in_use=True)  # the master goes with us, so there is nobody to tell
        if options.run_dir:
            member.keep_record(options.run_dir, **facts)
        lent = {"master_segment": member.config.local_hostname, "master_segment_bytes": options.segment_size}
        return manifest.model_copy(update=lent)
    if options.run_dir:
        address = manifest.master_server_address
        nothing_lent = {"segment_name": address, "endpoint": "", "segment_bytes": 0}
        stack.callback(Ledger(options.run_dir, master_server_address=address, **nothing_lent, **facts).close)
    return manifest


@contextmanager
def _published(path: Path, manifest: Manifest) -> Iterator[None]:
    try:
        write_atomically(path, manifest)
    except OSError as error:
        raise ConfigError(f"cannot write the manifest {path}: {error.strerror}") from None
    try:
        yield
    finally:
        with suppress(ConfigError, OSError):
            if read_manifest(path) == manifest:
                path.unlink()
