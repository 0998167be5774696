"""What a tool's JSON schema says of one value. A schema is a client's, and may be malformed in any way."""

from collections.abc import Mapping
from typing import Any

Schema = Mapping[str, Any]

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
MAX_STEPS = 256
"""Through the unions and references of one value, since references may form a loop."""

_ANNOTATIONS = {"title", "description", "default", "examples"}
_TYPE_OF = {dict: "object", list: "array", str: "string", float: "number", int: "integer", bool: "boolean"}


def type_of(value: object) -> str:
    return _TYPE_OF.get(type(value), "null")


def properties_of(schema: Schema) -> Schema:
    properties = schema.get("properties")
    return properties if isinstance(properties, Mapping) else {}


def choices_of(schema: Schema) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else None


def cases_of(schema: object, root: Schema, *, exact: bool = False) -> list[Schema]:
    """Schemas that are no unions or references, of which a value fits one. A keyword that cannot be undone stays.

    If `exact`, so does one whose cases would allow more than it does.
    """
    cases: list[Schema] = []
    unseen, steps = [schema], 0
    while unseen:
        case = unseen.pop()
        case = case if isinstance(case, Mapping) else {}
        if (steps := steps + 1) <= MAX_STEPS and (parts := _parts(case, root, exact)):
            unseen += reversed(parts)
        else:
            cases.append(case)
    return cases


def types_of(schema: object, root: Schema) -> set[str]:
    """Those that a value may have."""
    types: set[str] = set()
    for case in cases_of(schema, root):
        if (choices := choices_of(case)) is not None:
            types.update(map(type_of, choices))
        else:
            types.update([case["type"]] if case.get("type") in TYPES else TYPES)
    return types | {"integer"} if "number" in types else types


def _parts(schema: Schema, root: Schema, exact: bool) -> list[Schema]:
    """One union or reference undone. Each part takes on the keywords that stood beside it."""

    def beside(key: str, parts: list[Any]) -> list[Schema]:
        rest = {name: value for name, value in schema.items() if name != key}
        parts = [part if isinstance(part, Mapping) else {} for part in parts if part is not False]
        clashes = (name for part in parts for name in rest.keys() & part.keys() if rest[name] != part[name])
        return [] if exact and set(clashes) - _ANNOTATIONS else [{**rest, **part} for part in parts]

    match schema:
        case {"$ref": str(path)} if (target := _follow(path, root)) is not None:
            return beside("$ref", [target])
        case {"anyOf": list(parts)}:
            return beside("anyOf", parts)
        case {"oneOf": list(parts)} if not exact or "discriminator" in schema:
            return beside("oneOf", parts)
        case {"allOf": [part]}:
            return beside("allOf", [part])
        case {"type": list(types)}:
            return beside("type", [{"type": each} for each in types])
    return []


def _follow(path: str, root: Schema) -> object:
    first, *steps = path.split("/")
    target: object = root if first == "#" else None
    for step in steps:
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
    return target
