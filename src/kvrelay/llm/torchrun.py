"""What torchrun tells each process that it starts."""

import os
from typing import NamedTuple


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
