"""What torchrun tells each process that it starts, and by which addresses those processes reach each other."""

import os
import socket
from collections.abc import Callable
from ipaddress import ip_address
from typing import NamedTuple

import psutil

from kvrelay.errors import ConfigError


class Launch(NamedTuple):
    rank: int
    local_rank: int
    size: int


def launch_of_this_process() -> Launch | None:
    """None unless this process is one of several."""
    values = [
        os.environ.get(name, default) for name, default in (("RANK", ""), ("LOCAL_RANK", "0"), ("WORLD_SIZE", ""))
    ]
    launch = Launch(*map(int, values)) if all(value.isdecimal() for value in values) else None
    return launch if launch and launch.size > 1 else None


def meeting_address(exchange: Callable[[str], list[str]]) -> str:
    """The address of rank 0. `exchange` gives every rank's answer to the same question.

    Debian and Ubuntu resolve a host's own name to 127.0.1.1, so only the other hosts may know its real address.
    """
    name = os.environ["MASTER_ADDR"]
    if (own := _resolve(name)) is None:
        raise ConfigError(f"MASTER_ADDR is {name!r}, which has no address on this host")
    return next((address for address in (own, *exchange(own)) if not _is_loopback(address)), own)


def route_collectives(rank_zero: str) -> None:
    """Left alone, gloo listens at the address of the host's name, which may be loopback when the ranks are not."""
    if not _is_loopback(rank_zero) and not _is_loopback(_resolve(socket.gethostname())):
        return
    family, kind, _, _, target = socket.getaddrinfo(rank_zero, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # picks a route, and sends nothing
        own = probe.getsockname()[0]
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == own for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _resolve(name: str) -> str | None:
    try:
        return str(socket.getaddrinfo(name, 0, type=socket.SOCK_STREAM)[0][4][0])
    except OSError:
        return None


def _is_loopback(address: str | None) -> bool:
    """gloo falls back to loopback for a name that has no address."""
    return address is None or ip_address(address).is_loopback
