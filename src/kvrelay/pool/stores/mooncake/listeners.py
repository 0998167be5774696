"""Keeps Mooncake's ports to one network interface.

Mooncake listens on all of them, with no authentication, and has no setting for it. So its sockets are found among this
process's descriptors as soon as it has opened them, and before it is shown any memory.
"""

import errno
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path

import psutil

from kvrelay.errors import ConfigError

_LOOPBACK = "lo"
_HANG_UP_SECONDS = 3.0
_OPEN_STATES = ("01", "03", "08")
"""ESTABLISHED, SYN_RECV and CLOSE_WAIT, as /proc writes them."""

_one_at_a_time = threading.Lock()
"""Or two clients that start together would take each other's sockets for their own."""


def interface_of(host: str) -> str:
    """The name of the interface that has this address, or an address of this name."""
    try:
        answers = sorted(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM), key=lambda answer: answer[0])
    except (OSError, UnicodeError):
        raise ConfigError(f"cannot listen on {host!r}, which does not resolve; check local_hostname") from None
    owners = {
        entry.address.partition("%")[0]: label.partition(":")[0]  # an alias is labelled as in eth0:1
        for label, entries in psutil.net_if_addrs().items()
        for entry in entries
    }
    for address in (str(answer[4][0]) for answer in answers):
        if interface := _LOOPBACK if ip_address(address).is_loopback else owners.get(address):
            return interface
    raise ConfigError(f"cannot listen on {host}, which no interface of this host has; check local_hostname")


def bind_to_interface(listener: socket.socket, interface: str) -> None:
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, os.fsencode(interface))
    except OSError as error:
        advice = "; that takes Linux 5.7, or CAP_NET_RAW" if error.errno == errno.EPERM else ""
        raise ConfigError(f"cannot keep Mooncake's ports to {interface} ({error.strerror}){advice}") from None


@contextmanager
def listening_only_on(interface: str) -> Iterator[None]:
    """For the block in which Mooncake opens its ports. After an error they may be open, so close their owner."""
    with _one_at_a_time:
        before = {_identity(each) for each in _own_sockets()}
        yield
        ports = set()
        for each in _own_sockets():
            if _identity(each) not in before and _is_listener(each) and _is_on_all_interfaces(each):
                bind_to_interface(each, interface)
                ports.add(each.getsockname()[1])
        if not ports:
            raise ConfigError(f"cannot keep Mooncake's ports to {interface}, since they were not found")
        _hang_up(ports)


def _hang_up(ports: set[int]) -> None:
    """Nobody has been told these ports yet, so whoever is connected is a stranger.

    A connection that is queued or half open has no descriptor, and is ended once Mooncake has accepted it.
    """
    deadline = time.monotonic() + _HANG_UP_SECONDS
    while True:
        for each in _own_sockets():
            if each.getsockname()[1] in ports and not _is_listener(each):
                with suppress(OSError):  # it has ended already
                    each.shutdown(socket.SHUT_RDWR)
        if not (busy := ports & _ports_with_connections()):
            return
        if time.monotonic() > deadline:
            raise ConfigError(f"a stranger began to connect to Mooncake's port {min(busy)}, and cannot be cut off")
        time.sleep(0.01)


def _ports_with_connections() -> set[int]:
    tables = Path("/proc/thread-self/net").glob("tcp*")
    rows = (line.split() for table in tables for line in table.read_text().splitlines()[1:])
    return {int(row[1].rpartition(":")[2], 16) for row in rows if row[3] in _OPEN_STATES}


def _own_sockets() -> Iterator[socket.socket]:
    """A duplicate of each of this process's IP sockets, which is valid until the next is asked for."""
    for entry in Path("/proc/self/fd").iterdir():
        try:
            if not entry.is_socket():
                continue
            descriptor = os.dup(int(entry.name))
        except OSError as error:
            if error.errno != errno.EBADF:  # which means only that it was closed meanwhile
                raise
            continue
        try:
            # With this flag Python leaves the blocking mode alone, which a duplicate shares with its original.
            duplicate = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)
        except OSError:  # its number was reused meanwhile
            os.close(descriptor)
            continue
        with duplicate:
            if duplicate.family in (socket.AF_INET, socket.AF_INET6):
                yield duplicate


def _identity(each: socket.socket) -> int:
    return os.fstat(each.fileno()).st_ino


def _is_listener(each: socket.socket) -> bool:
    return bool(each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))


def _is_on_all_interfaces(each: socket.socket) -> bool:
    return ip_address(each.getsockname()[0]).is_unspecified
