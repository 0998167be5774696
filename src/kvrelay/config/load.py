"""Builds `Settings` from a file, flags and the pool shorthand. Every entry point comes through here."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError

from kvrelay.config.settings import Settings
from kvrelay.config.tensorrt import translate
from kvrelay.errors import ConfigError
from kvrelay.pool.config import FolderStoreConfig, MooncakeStoreConfig
from kvrelay.system.files import expand_user, read_mapping
from kvrelay.system.network import is_host_and_port
from kvrelay.system.section import Section, UnknownKey, explain

log = logging.getLogger(__name__)
_MISTYPED_POOL = re.compile(r"(dir|file):.*|localhost|(\d+\.){3}\d+|[\w.-]*:\d*/?|\[.*\](:\d+)?")
"""As a bare path, each would quietly make a folder that no other server shares."""

_FLAGS = ("host", "port", "grpc", "grpc_protocol", "enable_expert_parallel", "api_key", "served_model_name")
_VLLM_NAMES = {
    "block_size": "tokens_per_block",
    "enable_prefix_caching": "enable_block_reuse",
    "max_model_len": "max_seq_len",
    "max_num_batched_tokens": "max_num_tokens",
    "max_num_seqs": "max_batch_size",
}


def load_settings(
    model: str | os.PathLike[str],
    config: str | os.PathLike[str] | None = None,
    *,
    pool: str | os.PathLike[str] | None = None,
    pool_disk: str | os.PathLike[str] | None = None,
    role: str | None = None,
    segment_size: int | str | None = None,
    enable_expert_parallel: bool | None = None,
    **overrides: Any,
) -> Settings:
    """Merge the file `config` with the arguments, which win. An argument of None counts as not given."""
    data = read_mapping(Path(config)) if config else {}
    given = {key: value for key, value in overrides.items() if value is not None}
    data, given = translate(data), translate(given)
    data = _merge(data, {**given, "model": os.fspath(model)})
    if enable_expert_parallel:
        data["moe_expert_parallel_size"] = given.get("moe_expert_parallel_size", data.get("tensor_parallel_size", 1))
    if pool is not None:
        data["kv_connector_config"] = _with_pool(_section(data, "kv_connector_config"), os.fspath(pool))
    for key, value in (("role", role), ("segment_size", segment_size), ("disk_path", pool_disk)):
        if value is not None:
            data["kv_connector_config"] = _with_store_setting(_section(data, "kv_connector_config"), key, value)
    try:
        settings = Settings.model_validate(data)
    except ValidationError as error:
        raise ConfigError(explain(error, hint)) from None
    for note in unused_settings(settings):
        log.warning("%s", note)
    return settings


def load_pool_settings(options: Mapping[str, Any]) -> FolderStoreConfig | MooncakeStoreConfig:
    """For our plug-ins in other engines. `pool` is as for `--pool`, and its store's settings stand beside it."""
    settings = dict(options)
    if not isinstance(pool := settings.pop("pool", None), str):
        raise ConfigError('the extra config must name a pool, such as {"pool": "dir:///dev/shm/kv-pool"}')
    try:
        if (folder := _folder_of(pool)) is None:
            return MooncakeStoreConfig.model_validate(settings | {"pool": pool})
        return FolderStoreConfig.model_validate(settings | {"path": folder})
    except ValidationError as error:
        raise ConfigError(explain(error, lambda key: f"; this pool takes {', '.join(sorted(key.known))}")) from None


def _merge(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in over.items():
        both_sections = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = _merge(base[key], value) if both_sections else value
    return merged


def _section(data: Mapping[str, Any], key: str) -> dict[str, Any]:
    section = data.get(key) or {}
    if not isinstance(section, Mapping):
        raise ConfigError(f"{key} must hold `key: value` pairs")
    return dict(section)


def _with_pool(connector: dict[str, Any], pool: str) -> dict[str, Any]:
    folder = _folder_of(pool)
    if folder is None:
        connector.pop("folder_store", None)
        return _merge(connector, {"connector": "mooncake-store", "mooncake_store": {"pool": pool}})
    connector.pop("mooncake_store", None)
    return _merge(connector, {"connector": "folder-store", "folder_store": {"path": folder}})


def _folder_of(pool: str) -> str | None:
    """The folder that `pool` names, or None if it names a Mooncake pool."""
    scheme, separator, rest = pool.partition("://")
    is_bare = not separator and not is_host_and_port(pool)
    is_unknown = separator and (scheme not in ("dir", "file") or not rest)
    if not pool or is_unknown or (is_bare and _MISTYPED_POOL.fullmatch(pool)):
        raise ConfigError(f"pool {pool!r} is not dir://FOLDER, file://MANIFEST, HOST:PORT or a path")
    if separator:
        _warn_of_lost_slash(scheme, rest)
        return rest if scheme == "dir" else None
    is_mooncake = is_host_and_port(pool) or pool.endswith(".json") or expand_user(pool).is_file()
    return None if is_mooncake else pool


def _warn_of_lost_slash(scheme: str, path: str) -> None:
    top, slash, _ = path.partition("/")
    if top and slash and Path("/", top).is_dir() and not Path(top).exists():
        log.warning("%s://%s is under the working folder; did you mean %s:///%s?", scheme, path, scheme, path)


def _with_store_setting(connector: dict[str, Any], key: str, value: object) -> dict[str, Any]:
    if not connector and "MOONCAKE_CONFIG_PATH" not in os.environ:
        raise ConfigError(f"{key} needs a pool")
    if "folder_store" in connector and key == "segment_size":
        raise ConfigError("segment_size is memory lent to a Mooncake pool; a folder is limited by its max_size")
    return _merge(connector, {"folder_store" if "folder_store" in connector else "mooncake_store": {key: value}})


def hint(unknown: UnknownKey) -> str:
    """Empty if nothing is near. The same name in another section beats a similar one in this."""
    name = unknown.key.rpartition(".")[2].strip().lower().replace("-", "_")
    if name in _FLAGS:
        return f"; it is given only as the flag --{name.replace('_', '-')}"
    name, places = _VLLM_NAMES.get(name, name), list(_places(Settings, "at the top level"))
    keys = {key for key, _ in places}
    near = [name] if name in keys else get_close_matches(name, unknown.known, 1) or get_close_matches(name, keys, 1)
    if not near:
        return ""
    if near[0] in unknown.known:
        return f"; did you mean {near[0]!r}?"
    return f"; {near[0]!r} goes {' or '.join(place for key, place in places if key == near[0])}"


def _places(section: type[Section], place: str, prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, field in section.model_fields.items():
        yield key, place
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                yield from _places(kind, f"under {prefix}{key}", f"{prefix}{key}.")


def unused_settings(settings: Settings) -> Iterator[str]:
    """A sentence for each."""
    cache = settings.kv_cache_config
    reuse = cache.block_reuse_config
    if settings.enable_attention_dp and settings.tensor_parallel_size == 1:
        yield "enable_attention_dp has no effect, since tensor_parallel_size is 1"
    if cache.disk_cache_path and not cache.disk_cache_size:
        yield "disk_cache_path has no effect, since disk_cache_size is 0"
    if reuse.max_num_turns > 1 and reuse.policy != "per_conversation":
        yield f"max_num_turns has no effect, since the policy is {reuse.policy} and not per_conversation"
    if reuse.policy != "all_reusable" and not cache.enable_block_reuse:
        yield "block_reuse_config has no effect, since enable_block_reuse is false"
