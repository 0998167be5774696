import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from kvrelay.pool.stores.folder import FolderStore

_CLONE_NEWNS = 0x20000


@pytest.fixture
def in_memory():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


@pytest.fixture
def open_store(in_memory):
    """On `in_memory`, unless it is given a folder."""
    stores = []

    def open_store(max_bytes=None, folder=in_memory, **options):
        stores.append(FolderStore(folder, max_bytes, **options))
        return stores[-1]

    yield open_store
    for store in stores:
        store.close(in_use=False)


@pytest.fixture
def mount():
    """Mounts are seen only by this thread, and by the threads and processes that it starts."""
    libc, here = ctypes.CDLL(None), Path.cwd()
    with Path("/proc/thread-self/ns/mnt").open() as home:
        if libc.unshare(_CLONE_NEWNS):
            pytest.skip("needs a mount namespace")
        try:
            subprocess.run(["mount", "--make-rprivate", "/"], check=True)
            yield lambda *arguments: subprocess.run(["mount", *arguments], check=True)
        finally:
            assert libc.unshare(_CLONE_NEWNS) == libc.setns(home.fileno(), _CLONE_NEWNS) == 0
            os.chdir(here)
