"""Paths and settings files, as people write them."""

import json
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from kvrelay.errors import ConfigError
from kvrelay.system.sizes import MIB, format_size

MAX_FILE_BYTES = MIB
_TEXT_KEYS = {
    *("namespace", "model_key", "local_hostname", "device_name", "allowed_media_hosts", "lora_adapters"),
    *("path", "pool", "run_dir", "disk_cache_path", "speculative_model", "speculative_model_dir"),
}
"""Their values are names, even those that look like `1.10`, `010` or `no`."""
_YAML_TAG = "tag:yaml.org,2002:"


def expand_user(path: str | Path) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise ConfigError(f"cannot find the home folder that {path} starts with") from None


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
