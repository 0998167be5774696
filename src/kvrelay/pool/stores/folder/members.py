"""Which processes have a folder open. Each locks a file, and the kernel unlocks it when the process ends.

So a killed process is told from a frozen one, even from another container, and with no timeout.
"""

import os
import secrets
import weakref
from pathlib import Path

from kvrelay.pool.stores.folder.access import Access
from kvrelay.pool.stores.folder.database import try_lock


class Members:
    """Used only within transactions, or one process could find another's file before it is locked."""

    def __init__(self, folder: Path, access: Access) -> None:
        self._folder, self._access = folder, access
        self._name: str | None = None

    def join(self) -> str:
        """Gives our name."""
        if self._name is None:
            name = secrets.token_hex(8)
            file = self._access.open(self._folder / name)
            self._name, self._unlock = name, weakref.finalize(self, os.close, file)
            try_lock(file)
        return self._name

    def leave(self) -> None:
        if self._name:
            self._unlock()

    def others(self) -> list[str]:
        """Those that are alive. The files of the rest are removed."""
        return [path.name for path in self._folder.iterdir() if path.name != self._name and _sweep_unless_held(path)]


def _sweep_unless_held(path: Path) -> bool:
    file = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        if is_free := try_lock(file):
            path.unlink()
        return not is_free
    finally:
        os.close(file)
