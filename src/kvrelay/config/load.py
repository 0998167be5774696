"""Builds `Settings` from a file, flags and the pool shorthand. Every entry point comes through here."""

import json
import logging
import os
import re
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from kvrelay.config.key_hints import hint
from kvrelay.config.paths import expand_user
from kvrelay.config.section import UnknownKey
from kvrelay.config.settings import Settings
from kvrelay.config.sizes import MIB, format_size
from kvrelay.config.tensorrt import translate
from kvrelay.config.unused import unused_settings
from kvrelay.errors import ConfigError

log = logging.getLogger(__name__)

MAX_FILE_BYTES = MIB
_HOST_AND_PORT = re.compile(r"[\w.-]+:\d{1,5}")
_MISTYPED_POOL = re.compile(r"(dir|file):.*|localhost|(\d+\.){3}\d+|[\w.-]*:\d*/?|\[.*\](:\d+)?")
"""As a bare path, each would quietly make a folder that no other server shares."""
_TEXT_KEYS = {
    *("namespace", "model_key", "local_hostname", "device_name", "allowed_media_hosts", "lora_adapters"),
    *("path", "pool", "run_dir", "disk_cache_path", "speculative_model", "speculative_model_dir"),
}
"""Their values are names, even those that look like `1.10`, `010` or `no`."""
_YAML_TAG = "tag:yaml.org,2002:"


def load_settings(
    model: str | os.PathLike[str],
    config: str | os.PathLike[str] | None = None,
    *,
    pool: str | os.PathLike[str] | None = None,
    role: str | None = None,
    segment_size: int | str | None = None,
    **overrides: Any,
) -> Settings:
    """Merge the file `config` with the arguments, which win. An argument of None counts as not given."""
    data = read_mapping(Path(config)) if config else {}
    given = {key: value for key, value in overrides.items() if value is not None}
    dtype = (data | given).get("dtype")
    data, given = translate(data, dtype), translate(given, dtype)
    data = _merge(data, {**given, "model": os.fspath(model)})
    if pool is not None:
        data["kv_connector_config"] = _with_pool(_section(data, "kv_connector_config"), os.fspath(pool))
    for key, value in (("role", role), ("segment_size", segment_size)):
        if value is not None:
            data["kv_connector_config"] = _with_store_setting(_section(data, "kv_connector_config"), key, value)
    try:
        settings = Settings.model_validate(data)
    except ValidationError as error:
        raise ConfigError(explain(error)) from None
    for note in unused_settings(settings):
        log.warning("%s", note)
    return settings


def read_mapping(path: Path) -> dict[str, Any]:
    """Read a YAML or JSON file, in any Unicode encoding, whose top level is a mapping."""
    try:
        with expand_user(path).open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    if len(raw) > MAX_FILE_BYTES:
        raise ConfigError(f"{path} is larger than {format_size(MAX_FILE_BYTES)}")
    data = _parse(raw, path)
    if not isinstance(data, dict | None):
        raise ConfigError(f"{path} must hold `key: value` pairs, not a {type(data).__name__}")
    return data or {}


def explain(error: ValidationError) -> str:
    """One line for each fault, led by the dotted name of the setting."""
    lines = []
    for fault in error.errors():
        where, message = ".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, ")
        if fault["type"] not in ("value_error", "missing"):
            message += f", not {fault['input']!r}"
        if isinstance(cause := fault.get("ctx", {}).get("error"), UnknownKey):
            message += hint(cause)
        lines.append(f"{where}: {message}" if where else message)
    return "\n".join(lines)


def is_host_and_port(pool: str) -> bool:
    return _HOST_AND_PORT.fullmatch(pool) is not None


class _Loader(yaml.SafeLoader):
    """Keeps names as they are written, and refuses two equal keys, of which YAML would silently drop the first."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
                seen.add(key.value)
                if key.value in _TEXT_KEYS:
                    _keep_as_written(value)
        return super().construct_mapping(node, deep)


_Loader.add_constructor(f"{_YAML_TAG}timestamp", lambda _, node: node.value)  # no setting is a date


def _keep_as_written(node: yaml.Node) -> None:
    """A name, a list of names, or a mapping between them."""
    nodes = node.value if isinstance(node, yaml.CollectionNode) else [node]
    if isinstance(node, yaml.MappingNode):
        nodes = [each for pair in node.value for each in pair]
    for each in nodes:
        if isinstance(each, yaml.ScalarNode) and each.tag.removeprefix(_YAML_TAG) in ("int", "float", "bool"):
            each.tag = f"{_YAML_TAG}str"


def _json_object(path: Path, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).most_common(1):
        if count > 1:
            raise ConfigError(f"{path}: {key!r} is set twice")
    for key, value in pairs:
        if key in _TEXT_KEYS and isinstance(value, float):  # how it was written is lost by now
            raise ConfigError(f"{path}: {key} is a name, so put it in quotes")
    return dict(pairs)


def _parse(raw: bytes, path: Path) -> Any:
    try:
        # JSON first, because it may be indented with tabs and YAML may not.
        return json.loads(raw, object_pairs_hook=partial(_json_object, path))
    except ConfigError:
        raise
    except (ValueError, RecursionError):
        pass
    try:
        return yaml.load(raw, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(filter(None, (error.context, error.problem)))
        problem = "YAML takes spaces here, not a tab" if r"'\t'" in problem else problem
        raise ConfigError(f"{path}, line {line}: {problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ConfigError(f"{path} is not UTF-8 or UTF-16 YAML: {error}") from None
    except (ValueError, LookupError) as error:  # PyYAML lets these out, for `0x_` or `!!bool maybe`
        raise ConfigError(f"{path} has a value that YAML cannot read: {error}") from None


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
