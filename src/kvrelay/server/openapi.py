"""The OpenAPI document. Routes read their own bodies, within limits, so FastAPI has to be told what those are."""

from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

_SCHEMAS = "#/components/schemas/"
_TEXT_OR_NULL = {"type": ["string", "null"]}
_ERROR_FIELDS = {
    "message": {"type": "string"},
    "type": {"type": "string"},
    "param": _TEXT_OR_NULL,
    "code": _TEXT_OR_NULL,
}
_ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {"error": {"type": "object", "required": list(_ERROR_FIELDS), "properties": _ERROR_FIELDS}},
}


def describe(app: FastAPI, bodies: Mapping[str, type[BaseModel]], model_names: Sequence[str]) -> dict[str, Any]:
    """`bodies` has the body of each route that takes one, by its path."""
    document = app.openapi()
    _, made = models_json_schema([(body, "validation") for body in bodies.values()], ref_template=_SCHEMAS + "{model}")
    schemas = {**made["$defs"], "Error": _ERROR}
    document["components"] = {"schemas": schemas, "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}}}
    document["security"] = [{}, {"apiKey": []}]
    for path, operations in document["paths"].items():
        for operation in operations.values():
            operation["responses"].pop("422", None)
            operation["responses"]["default"] = {"description": "A refusal or a failure", **_json("Error")}
        if body := bodies.get(path):
            _add_body(operations["post"], body, schemas[body.__name__], model_names)
    return document


def _add_body(operation: dict[str, Any], body: type[BaseModel], schema: dict[str, Any], names: Sequence[str]) -> None:
    operation["requestBody"] = {"required": True, **_json(body.__name__)}
    if "model" in body.model_fields:
        schema["properties"]["model"] = {"enum": list(names)}
    if "stream" in body.model_fields:
        operation["responses"]["200"]["content"]["text/event-stream"] = {}


def _json(schema_name: str) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": {"$ref": _SCHEMAS + schema_name}}}}
