"""The embedded store: a folder that any number of servers on one host share. docs/format.md defines its files."""

from kvrelay.pool.stores.folder.store import FolderStore

__all__ = ["FolderStore"]
