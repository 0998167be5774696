"""The file through which servers find a master."""

import secrets
from pathlib import Path

from pydantic import BaseModel, ValidationError

from kvrelay.errors import ConfigError
from kvrelay.pool.config import Protocol
from kvrelay.system.files import read_mapping
from kvrelay.system.section import explain

MANIFEST_VERSION = 1
PEER_TO_PEER = "P2PHANDSHAKE"


class Manifest(BaseModel, frozen=True):
    """Keys that a later release adds are ignored. One that cannot be ignored comes with a new version."""

    format_version: int = MANIFEST_VERSION
    master_server_address: str
    metadata_server: str = PEER_TO_PEER
    protocol: Protocol = "tcp"
    namespace: str | None = None
    eviction_ratio: float | None = None
    metrics_host: str | None = None
    metrics_port: int | None = None
    master_segment: str | None = None
    """Memory that the master lends. Pages go there first, so that they outlive the servers."""
    master_segment_bytes: int = 0


def read_manifest(path: Path) -> Manifest:
    data = read_mapping(path)
    if (version := data.get("format_version", MANIFEST_VERSION)) != MANIFEST_VERSION:
        raise ConfigError(f"{path} has format version {version}; this kvrelay reads version {MANIFEST_VERSION}")
    try:
        return Manifest.model_validate(data)
    except ValidationError as error:
        raise ConfigError(f"{path} is not a pool manifest: {explain(error)}") from None


def write_atomically(path: Path, content: BaseModel) -> None:
    """A reader sees the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        temporary.write_text(content.model_dump_json(indent=2) + "\n")
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
