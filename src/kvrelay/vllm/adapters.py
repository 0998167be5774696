"""Names LoRA adapters by their content.

vLLM knows an adapter by a number, keeps its KV under its name and path, and reads its files whenever it has to. So the
scheduler hashes the files, and each worker makes sure that vLLM never read any others under that number or name.
"""

import logging
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import try_to_load_from_cache

from kvrelay.core.hashing import digest
from kvrelay.errors import ConfigError
from kvrelay.model.lora_files import fingerprint_adapter

log = logging.getLogger(__name__)

_CONFIG = "adapter_config.json"
_FILES = ("adapter_*", "*.safetensors", "new_embeddings.*")
_SETTINGS = ("lora_dtype", "target_modules", "enable_tower_connector_lora", "enable_mixed_moe_lora_format")
_MAX_NAMES = 1 << 18
_MAX_DIGESTS = 4096


class Files(NamedTuple):
    """Equal for as long as nothing has written to them."""

    folder: Path
    changed_at: tuple[tuple[str, int], ...]


class Adapter(NamedTuple):
    number: int
    name: tuple[str, str]
    """With its path."""
    files: Files | None
    """None if they are not on this host."""


def look_at(request: Any) -> Adapter:
    """Takes vLLM's `LoRARequest`."""
    return Adapter(request.lora_int_id, (request.lora_name, request.lora_path), _files(request.lora_path))


def adapter_digest(files: Files | None, request: Any, settings: Any) -> bytes | None:
    """None if there is no telling what vLLM will load. The first call for any files reads them."""
    if files is None or (content := _content(files)) is None:
        return None
    used = [getattr(settings, name) for name in _SETTINGS]
    return digest(vllm_adapter=content, settings=repr(used), is_3d=request.is_3d_lora_weight)


class LoadedAdapters:
    """The files that each number and each name have stood for, in one worker."""

    def __init__(self) -> None:
        self._files: dict[object, Files | None] = {}

    def note(self, adapter: Adapter) -> bool:
        """Gives whether these are the only ones. vLLM's own cache may hold the KV of any others for good."""
        keys = (adapter.number, adapter.name)
        if len(self._files) >= _MAX_NAMES and not all(key in self._files for key in keys):
            self._files |= {key: None for key in keys if key in self._files}
            return False
        known = [self._files.setdefault(key, adapter.files) for key in keys]
        if known != [adapter.files] * 2:
            if all(known):
                log.warning("adapter %r has changed, and no longer uses the pool; give it a new name", adapter.name[0])
            self._files |= dict.fromkeys(keys)
        return self._files[adapter.number] is not None


@lru_cache(_MAX_DIGESTS)
def _content(files: Files) -> str | None:
    try:
        content = fingerprint_adapter(files.folder).value
    except ConfigError as error:
        log.warning("the adapter in %r does not use the pool: %s", str(files.folder), error)
        return None
    return content if _files(str(files.folder)) == files else None


def _files(path: str) -> Files | None:
    try:
        folder = Path(path).expanduser().absolute()
        if not folder.exists() and isinstance(fetched := try_to_load_from_cache(path, _CONFIG), str):
            folder = Path(fetched).parent
        found = sorted({file for pattern in _FILES for file in folder.glob(pattern)})
        # Unlike the time of modification, no copying tool can set this one back.
        changed_at = tuple((str(file.resolve()), file.stat().st_ctime_ns) for file in found)
    except (OSError, RuntimeError, ValueError):  # vLLM will say what is wrong with the path
        return None
    return Files(folder, changed_at) if changed_at else None
