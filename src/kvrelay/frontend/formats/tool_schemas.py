"""Loosens the schema of a tool that is not strict, so that what llguidance cannot enforce is ignored."""

import re
from collections.abc import Mapping
from typing import Any

_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_UNENFORCEABLE = re.compile(r"\(\?(<?[=!]|>|P=)|\\[1-9bBkZ]")
"""Lookaround, atomic groups, backreferences and word boundaries."""
_MAPS_OF_SCHEMAS = ("properties", "$defs", "definitions")


def without_hard_patterns(schema: Any) -> Any:
    """All else stays in force."""
    if isinstance(schema, list):
        return list(map(without_hard_patterns, schema))
    if not isinstance(schema, Mapping):
        return schema
    kept = {}
    for key, value in schema.items():
        if key in _MAPS_OF_SCHEMAS and isinstance(value, Mapping):
            kept[key] = {name: without_hard_patterns(each) for name, each in value.items()}
        elif key in ("const", "enum"):
            kept[key] = value
        elif not (key == "pattern" and isinstance(value, str) and _UNENFORCEABLE.search(value.replace("\\\\", ""))):
            kept[key] = without_hard_patterns(value)
    return kept


def outline(schema: object) -> dict[str, Any]:
    """Only names, types and choices, as far as they are well formed. For a schema that does not compile otherwise."""
    if not isinstance(schema, Mapping):
        return {}
    kept: dict[str, Any] = {}
    kinds = schema.get("type")
    if kinds in _TYPES or (isinstance(kinds, list) and kinds and all(kind in _TYPES for kind in kinds)):
        kept["type"] = kinds
    if isinstance(choices := schema.get("enum"), list) and choices:
        return {"enum": choices}  # without the type, which they may contradict
    if isinstance(properties := schema.get("properties"), Mapping):
        kept["properties"] = {name: outline(each) for name, each in properties.items()}
    if isinstance(required := schema.get("required"), list):
        kept["required"] = [name for name in required if isinstance(name, str)]
    if "items" in schema:
        kept["items"] = outline(schema["items"])
    if schema.get("additionalProperties") is False and "patternProperties" not in schema:
        kept["properties"] = {name: {} for name in kept.get("required", ())} | kept.get("properties", {})
        kept["additionalProperties"] = False
    return kept
