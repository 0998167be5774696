"""Two hosts on one machine: network namespaces joined by a veth pair, and to nothing else."""

import ctypes
import os
import secrets
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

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
        _run("tc", "-n", self.name, "qdisc", "replace", "dev", "wire", "root", *shaper)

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
        first.ip("link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", second.name)
        for host in (first, second):
            host.ip("address", "add", f"{host.address}/24", "dev", "wire")
            host.ip("link", "set", "wire", "up")
            host.ip("link", "set", "lo", "up")
        yield first, second
