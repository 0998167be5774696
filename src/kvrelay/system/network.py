"""Addresses on a network."""

import re
from urllib.parse import urlsplit

_ADDRESS = re.compile(r"((?P<name>[\w.-]+)|\[[0-9A-Fa-f:.]+\])(?P<port>:\d{1,5})?")
"""`urlsplit` alone would pass over a user, a path, a wildcard or a line break."""


def split_address(address: str) -> tuple[str, int | None]:
    """The host and the port of HOST or HOST:PORT. Raises `ValueError` for anything else."""
    parts = urlsplit(f"//{address}")
    if not (parts.hostname and _ADDRESS.fullmatch(address)):
        raise ValueError(f"{address!r} is not HOST or HOST:PORT")
    return parts.hostname, parts.port


def is_host_and_port(text: str) -> bool:
    """Whether it is meant as a name or an IPv4 address with a port, even if that port is out of range."""
    match = _ADDRESS.fullmatch(text)
    return bool(match and match["name"] and match["port"])
