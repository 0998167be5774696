"""How much memory this process could still take."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

# (limit, usage, the entry of memory.stat that could be reclaimed), for cgroup v2 and v1
_V2 = ("memory.max", "memory.current", "inactive_file")
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


class _Cgroup(NamedTuple):
    limit: int
    headroom: int


def available_memory(root: Path = Path("/")) -> int:
    """In bytes: the least that the host and every enclosing cgroup have left."""
    return max(0, min([psutil.virtual_memory().available, *(group.headroom for group in _cgroups(root))]))


def memory_limit(root: Path = Path("/")) -> int:
    """In bytes: the least that the host and every enclosing cgroup allow in all."""
    return min([psutil.virtual_memory().total, *(group.limit for group in _cgroups(root))])


def is_in_memory(path: Path) -> bool:
    """Whether files there count against the memory of whoever writes them."""
    real = path.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return innermost is not None and innermost.fstype in ("tmpfs", "devtmpfs")


def _cgroups(root: Path) -> Iterator[_Cgroup]:
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, names = (root / "sys/fs/cgroup/memory", _V1) if controllers else (root / "sys/fs/cgroup", _V2)
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            if (figures := _read_cgroup(mount / group, *names)) is not None:
                yield figures


def _read_cgroup(group: Path, limit: str, usage: str, reclaimable: str) -> _Cgroup | None:
    try:
        stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        allowed = int((group / limit).read_text())
        return _Cgroup(allowed, allowed - int((group / usage).read_text()) + int(stat.get(reclaimable, 0)))
    except (OSError, ValueError):  # not visible from this container, or the limit is "max"
        return None
