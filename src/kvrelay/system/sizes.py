"""Byte sizes as people write them."""

import logging
import re
from decimal import Decimal

log = logging.getLogger(__name__)

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40
_SIZE = re.compile(r"(\d+(?:\.\d*)?(?:e\+?\d{1,2})?|\.\d+)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_size(value: object) -> int:
    """Read `4096`, `512MiB` or `1.5 GiB`, in any letter case. `GB` is decimal."""
    match = _SIZE.fullmatch(str(value).strip())
    if match is None:
        raise ValueError(f"{value!r} is not a size; write bytes, or a number and a unit such as 512MiB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    size = int(Decimal(number) * (1024 if binary else 1000) ** power)
    if prefix and not binary:
        log.info("%s is read as decimal: %d bytes (%s)", value, size, format_size(size))
    return size


def format_size(size: float) -> str:
    """Write a size in binary units, in a form that `parse_size` reads."""
    for unit, name in ((TIB, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size >= unit:
            return f"{size / unit:.1f}".removesuffix(".0") + name
    return f"{size:.0f}B"
