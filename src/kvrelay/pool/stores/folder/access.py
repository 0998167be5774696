"""Who may use a pool's folder. Whoever can write to it can choose the servers' answers, since checksums are public."""

import os
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

_ADVICE = "name a folder of your own, or set folder_store.shared to share this one on purpose"


class Private:
    """Only the server's own user. `root` is the store's folder inside `path`, and holds `inner`."""

    def __init__(self, path: Path, root: Path, inner: Sequence[Path]) -> None:
        self._path, self._root, self._inner = path, root, inner

    def check(self) -> None:
        """Raises OSError. A folder that is missing passes, since deleting it is how a pool is reset."""
        with suppress(FileNotFoundError):
            # Its group may write, as under a umask of 002, and all may if it is sticky, as /dev/shm is.
            # The most that they can do is to replace `root`, which then has another owner.
            mode = _mode_if_owned(self._path, (os.geteuid(), 0))
            if mode & stat.S_IWOTH and not mode & stat.S_ISVTX:
                raise _open_to_others(self._path, mode)
            if _mode_if_private(self._root) & (stat.S_IXGRP | stat.S_IXOTH):
                for folder in self._inner:
                    _mode_if_private(folder)

    def make_folders(self) -> None:
        self.check()
        for folder in (self._path, self._root, *self._inner):
            if not folder.is_dir():
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                self.check()  # another user may have been quicker

    def open(self, file: Path) -> int:
        """For reading and writing. It is made if it is missing."""
        return _open(file)


class Shared:
    """Everyone who can write to `path`: all that is made inside gets its group, and is closed to the rest."""

    def __init__(self, path: Path, root: Path, inner: Sequence[Path]) -> None:
        self._path, self._folders = path, (root, *inner)
        # Kept, so that a folder which is deleted comes back as it was.
        self._group, self._mode = os.getegid(), 0o770
        with suppress(FileNotFoundError):
            status = path.stat()
            self._group = status.st_gid
            self._mode = 0o700 | sum(rights for rights in (0o070, 0o007) if status.st_mode & rights & 0o222)
        if root.is_dir() and (status := root.stat()).st_uid == os.geteuid() and status.st_mode & 0o777 != self._mode:
            for entry in (*root.glob("*/*"), *root.glob("*"), root):  # it was private until now
                with suppress(FileNotFoundError):
                    self._share(entry)

    def check(self) -> None:
        with suppress(FileNotFoundError):
            self._folders[0].stat()

    def make_folders(self) -> None:
        for folder in (self._path, *self._folders):
            if not folder.is_dir():
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._share(folder)

    def open(self, file: Path) -> int:
        descriptor = _open(file)
        self._set_permissions(descriptor, self._mode & 0o666)
        return descriptor

    def _share(self, entry: Path) -> None:
        """A folder passes its group on, for the files that SQLite makes."""
        descriptor = os.open(entry, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        self._set_permissions(descriptor, self._mode | stat.S_ISGID if entry.is_dir() else self._mode & 0o666)
        os.close(descriptor)

    def _set_permissions(self, descriptor: int, mode: int) -> None:
        """What another user made is not ours to change, and that user has done it."""
        with suppress(OSError):
            os.fchown(descriptor, -1, self._group)
        with suppress(OSError):
            os.fchmod(descriptor, mode)


Access = Private | Shared


def _open(file: Path) -> int:
    return os.open(file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def _mode_if_owned(folder: Path, users: Sequence[int]) -> int:
    status = folder.stat()
    for owner in (folder.lstat().st_uid, status.st_uid):
        if owner not in users:
            raise PermissionError(0, f"{folder} belongs to user {owner}; {_ADVICE}")
    return status.st_mode


def _mode_if_private(folder: Path) -> int:
    if (mode := _mode_if_owned(folder, (os.geteuid(),))) & (stat.S_IWGRP | stat.S_IWOTH):
        raise _open_to_others(folder, mode)
    return mode


def _open_to_others(folder: Path, mode: int) -> PermissionError:
    return PermissionError(0, f"other users can write to {folder} (mode {stat.S_IMODE(mode):04o}); {_ADVICE}")
