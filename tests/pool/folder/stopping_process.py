"""Reads lines of `FOLDER STEP`. For each, a child uses the folder, and freezes at the STEPth new line of the store.

It answers with the child's id once that is frozen, or with 0 if it ended first, and then with its exit code.
"""

import os
import signal
import sys
import threading
from pathlib import Path

from kvrelay.core.eviction import Priority
from kvrelay.pool.stores.folder import FolderStore
from tests.support.folders import SIZE, names, write

MAX_BYTES = 16 * SIZE


def freeze_at(step):
    seen = set()

    def trace(frame, event, _):
        if "/stores/folder/" not in frame.f_code.co_filename:
            return None
        if (line := (frame.f_code.co_filename, frame.f_lineno)) not in seen:
            seen.add(line)
            if len(seen) == step:
                signal.raise_signal(signal.SIGSTOP)
        return trace

    threading.settrace(trace)
    sys.settrace(trace)


def use(folder):
    """Opens, migrates if need be, adds a file, looks up, and evicts."""
    store = FolderStore(folder, MAX_BYTES)
    if not (folder / "only-open").exists():
        write(store, names("first", 10))
        store.contains(["first-0"])
        write(store, names("second", 2), 2 * SIZE, priority=Priority(40))
    store.close(in_use=False)


def main():
    for line in sys.stdin:
        folder, step = line.split()
        if not (child := os.fork()):
            freeze_at(int(step))
            use(Path(folder))
            os._exit(0)
        _, status = os.waitpid(child, os.WUNTRACED)
        print(child if os.WIFSTOPPED(status) else 0, flush=True)
        if os.WIFSTOPPED(status):
            _, status = os.waitpid(child, 0)
        print(os.waitstatus_to_exitcode(status), flush=True)


if __name__ == "__main__":
    main()
