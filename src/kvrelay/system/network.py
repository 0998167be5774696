"""Addresses on a network."""

import re

_HOST_AND_PORT = re.compile(r"[\w.-]+:\d{1,5}")


def is_host_and_port(pool: str) -> bool:
    return _HOST_AND_PORT.fullmatch(pool) is not None
