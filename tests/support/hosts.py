"""Two hosts on one machine: network namespaces joined by a veth pair, and to nothing else."""

import ctypes
import os
import secrets
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

_CLONE_NEWNET = 0x40000000


def _run(*command):
    subprocess.run(command, check=True, capture_output=True, text=True, timeout=30)


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Host:
    def __init__(self, address):
        self.name, self.address = f"kvrelay-test-{secrets.token_hex(4)}", address

    def ip(self, *arguments):
        _run("ip", "-n", self.name, *arguments)

    def limit_sending(self, rate):
        shaper = ("tbf", "rate", rate, "burst", "32kb", "latency", "1s")
        _run("tc", "-n", self.name, "qdisc", "replace", "dev", "eth0", "root", *shaper)

    def reaches(self, address, port):
        with self.inside():
            try:
                socket.create_connection((address, port), timeout=10).close()
            except ConnectionRefusedError:  # any other error would mean that the link itself is down
                return False
        return True

    def ports_of(self, pid):
        """Those on which a process on this host and its descendants listen."""
        with self.inside():
            rows = [
                line.split()
                for table in Path("/proc/thread-self/net").glob("tcp*")
                for line in table.read_text().splitlines()
            ]
        family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
        held = set()
        for link in (link for each in family for link in Path(f"/proc/{each.pid}/fd").iterdir()):
            with suppress(FileNotFoundError):
                held.add(link.readlink().name)
        return {int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in held}

    @contextmanager
    def inside(self):
        """Sockets and processes that this thread makes belong to the host, and stay there."""
        with Path("/proc/thread-self/ns/net").open() as home, Path("/run/netns", self.name).open() as away:
            _enter(away)
            try:
                yield
            finally:
                _enter(home)


@contextmanager
def two_hosts():
    first, second = Host("192.0.2.1"), Host("192.0.2.2")
    with ExitStack() as stack:
        for host in (first, second):
            _run("ip", "netns", "add", host.name)
            stack.callback(_run, "ip", "netns", "delete", host.name)
        first.ip("link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns", second.name)
        for host in (first, second):
            host.ip("address", "add", f"{host.address}/24", "dev", "eth0")
            host.ip("link", "set", "eth0", "up")
            host.ip("link", "set", "lo", "up")
        yield first, second


def add_link(first, second, name, *pairs):
    """Each pair is the two hosts' addresses, with the length of their prefix."""
    first.ip("link", "add", name, "type", "veth", "peer", "name", name, "netns", second.name)
    for host, addresses in zip((first, second), zip(*pairs, strict=True), strict=True):
        for address in addresses:
            host.ip("address", "add", address, "dev", name, *["nodad"] * (":" in address))
        host.ip("link", "set", name, "up")
