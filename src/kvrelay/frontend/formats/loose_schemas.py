"""Two ways to loosen a schema that llguidance cannot enforce, for tools that are not strict."""

import re
from collections.abc import Mapping
from typing import Any

from kvrelay.frontend.formats.schemas import TYPES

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
        elif not (key == "pattern" and _is_unenforceable(value)):
            kept[key] = without_hard_patterns(value)
    return kept


def _is_unenforceable(pattern: object) -> bool:
    """An escaped backslash or bracket is a letter like any other."""
    return isinstance(pattern, str) and bool(_UNENFORCEABLE.search(re.sub(r"\\[\\(]", "_", pattern)))


def outline(schema: object) -> dict[str, Any]:
    """Only names, types and choices, as far as they are well formed. For a schema that does not compile otherwise."""
    if not isinstance(schema, Mapping):
        return {}
    kept: dict[str, Any] = {}
    kinds = schema.get("type")
    if kinds in TYPES or (isinstance(kinds, list) and kinds and all(kind in TYPES for kind in kinds)):
        kept["type"] = kinds
    if isinstance(choices := schema.get("enum"), list) and choices:
        return {"enum": choices}  # without the type, which they may contradict
    if isinstance(properties := schema.get("properties"), Mapping):
        kept["properties"] = {name: outline(each) for name, each in properties.items()}
    if isinstance(required := schema.get("required"), list):
        kept["required"] = [name for name in required if isinstance(name, str)]
    if "items" in schema and "prefixItems" not in schema:  # or it is the schema of only the later items
        kept["items"] = outline(schema["items"])
    if schema.get("additionalProperties") is False and "patternProperties" not in schema:
        kept["properties"] = {name: {} for name in kept.get("required", ())} | kept.get("properties", {})
        kept["additionalProperties"] = False
    return kept
