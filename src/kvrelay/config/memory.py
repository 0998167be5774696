"""How much memory this process could still take."""

from collections.abc import Iterator
from pathlib import Path

import psutil

# (limit, usage, the entry of memory.stat that could be reclaimed), for cgroup v2 and v1
_V2 = ("memory.max", "memory.current", "inactive_file")
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


def available_memory(root: Path = Path("/")) -> int:
    """In bytes: the least that the host and every enclosing cgroup have left."""
    return max(0, min([psutil.virtual_memory().available, *_cgroup_headrooms(root)]))


def _cgroup_headrooms(root: Path) -> Iterator[int]:
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, names = (root / "sys/fs/cgroup/memory", _V1) if controllers else (root / "sys/fs/cgroup", _V2)
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            if (headroom := _headroom(mount / group, *names)) is not None:
                yield headroom


def _headroom(group: Path, limit: str, usage: str, reclaimable: str) -> int | None:
    try:
        stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        return int((group / limit).read_text()) - int((group / usage).read_text()) + int(stat.get(reclaimable, 0))
    except (OSError, ValueError):  # not visible from this container, or the limit is "max"
        return None
