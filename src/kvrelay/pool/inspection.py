"""What an operator can learn of a pool without a model."""

from collections.abc import Iterator, Sequence
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

Page = NDArray[np.uint8]


class ModelPages(BaseModel):
    """The pages of one layer group of one model, on one rank. Keys are digests, so no pool knows a model's name."""

    key_prefix: str
    pages: int
    bytes: int | None = None


class Status(BaseModel):
    """None stands for what this kind of store does not know."""

    store: Literal["folder", "mooncake"]
    pages: int
    used_bytes: int
    max_bytes: int | None
    members: int | None
    models: list[ModelPages]
    oldest_seconds: float | None = None
    newest_seconds: float | None = None
    salts: int | None = None
    pinned_pages: int | None = None
    pinned_bytes: int | None = None
    kept_bytes: int | None = None
    notes: list[str] = []


class Deletion(BaseModel):
    deleted_pages: int
    notes: list[str] = []


class Deleting(Protocol):
    """One level of a pool, as a server deletes from it."""

    def delete_pages(self, keys: Sequence[str]) -> Deletion: ...

    def delete_tenant(self, tenant: str) -> Deletion: ...


class Inspectable(Protocol):
    def status(self) -> Status: ...

    def read_pages(self) -> Iterator[tuple[str, Page | None]]:
        """Each page with its key. None is for one that is listed, and cannot be read."""
        ...

    def delete_all(self) -> Deletion: ...

    def delete_tenant(self, tenant: str) -> Deletion: ...


def key_prefix(key: str) -> str:
    return key.rpartition("-")[0]
