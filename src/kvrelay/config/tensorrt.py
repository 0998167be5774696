"""Lets a settings file that was written for TensorRT-LLM be used as it is, or says what stands in the way."""

import logging
from collections.abc import Mapping
from typing import Any

from kvrelay.config.tensorrt_keys import CACHE_DTYPES, IGNORED, LACKING, RENAMED
from kvrelay.errors import ConfigError

log = logging.getLogger(__name__)


def translate(data: Mapping[str, Any], dtype: object) -> dict[str, Any]:
    """A copy with TensorRT-LLM's own keys renamed or taken out. Any other key is left for the settings to judge.

    `dtype` is the model's, wherever that was set.
    """
    top = {key: dict(value) if isinstance(value, Mapping) else value for key, value in data.items()}
    ignored, refusals = [], []
    for name in (*IGNORED, *LACKING, *RENAMED):
        heading, _, key = name.rpartition(".")
        section = top.get(heading) if heading else top
        if not isinstance(section, dict) or key not in section:
            continue
        value = section.pop(key)
        if name in RENAMED:
            _set(top, name, value)
        elif name in CACHE_DTYPES and str(value).strip().lower() == str(dtype).strip().lower():
            ignored.append(name)
        elif name in LACKING and LACKING[name].is_asked_for(value):
            refusals.append(f"{name}: {LACKING[name].refusal}")
        else:
            ignored.append(name)
    if refusals:
        raise ConfigError("\n".join(refusals))
    if ignored:
        log.info("these TensorRT-LLM settings have no effect here: %s", ", ".join(sorted(ignored)))
    return top


def _set(top: dict[str, Any], old_name: str, value: object) -> None:
    heading, _, key = RENAMED[old_name].partition(".")
    if top.get(heading) is None:
        top[heading] = {}
    section = top[heading]
    if value is None or not isinstance(section, dict):  # the settings will refuse such a section
        return
    if section.get(key) not in (None, value):
        raise ConfigError(f"{old_name} is another name for {RENAMED[old_name]}, and the two differ")
    section[key] = value
