"""The fields that give a reply's content a structure: OpenAI's `response_format`, and vLLM's."""

from collections.abc import Callable, Iterator
from typing import Annotated, Literal

from pydantic import Field, model_validator

from kvrelay.errors import RequestError
from kvrelay.frontend.formats.grammars import choice_lark, ebnf_lark, json_lark, parse_schema, regex_lark
from kvrelay.frontend.formats.lark_writer import AddedToken
from kvrelay.frontend.formats.structural_tags import structural_tag_lark
from kvrelay.server.fields import FAIL_FAST, Fields, JsonObject, Texts

Constraint = tuple[Callable[..., str], object]
"""A way to make a Lark grammar, and what to make it from."""
_FORMAT_KEYS = {"name", "description", "schema", "strict"}


class JsonSchemaFormat(Fields):
    json_schema: Annotated[JsonObject | None, Field(alias="schema")] = None

    @model_validator(mode="before")
    @classmethod
    def _is_not_the_schema_itself(cls, data: object) -> object:
        if isinstance(data, dict) and data.get("schema") is None and not data.keys() <= _FORMAT_KEYS:
            raise RequestError("response_format", "the schema belongs in response_format.json_schema.schema")
        return data


class ResponseFormat(Fields):
    """OpenAI's, and those of TensorRT-LLM and vLLM, whose types each have their own fields beside them."""

    type: Literal["text", "json_object", "json_schema", "json", "regex", "ebnf", "structural_tag"]
    json_schema: JsonSchemaFormat | None = None
    bare_schema: Annotated[JsonObject | None, Field(alias="schema")] = None
    regex: str | None = None
    ebnf: str | None = None
    format: JsonObject | None = None
    structures: Annotated[list[JsonObject], FAIL_FAST] | None = None
    triggers: Texts | None = None


class StructuredOutputs(Fields):
    json_schema: Annotated[JsonObject | str | None, Field(alias="json")] = None
    json_object: bool = False
    regex: str | None = None
    choice: Texts | None = None
    grammar: str | None = None
    structural_tag: JsonObject | str | None = None


class StructureFields(Fields):
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs | None = None
    guided_json: JsonObject | str | None = None
    guided_regex: str | None = None
    guided_choice: Texts | None = None
    guided_grammar: str | None = None
    structural_tag: JsonObject | str | None = None

    @property
    def structure_field(self) -> str | None:
        return next((field for field, _ in self._constraints()), None)

    def answer_lark(self, added_token: AddedToken) -> str | None:
        constraints = list(self._constraints())
        if len(constraints) > 1:
            fields = " and ".join(field for field, _ in constraints)
            raise RequestError(constraints[1][0], f"a reply can have only one structure, but got {fields}")
        for _, (make, source) in constraints:
            return make(source, added_token) if make is structural_tag_lark else make(source)
        return None

    def _constraints(self) -> Iterator[tuple[str, Constraint]]:
        if self.response_format.type == "structural_tag":
            yield "response_format", (structural_tag_lark, dict(self.response_format))
        elif self.response_format.type != "text":
            yield "response_format", (_format_lark, self.response_format)
        if (given := self.structured_outputs) is not None:
            yield from (("structured_outputs", each) for each in _structured_constraints(given))
        guided: dict[str, Constraint] = {
            "guided_json": (_schema_lark, self.guided_json),
            "guided_regex": (regex_lark, self.guided_regex),
            "guided_choice": (choice_lark, self.guided_choice),
            "guided_grammar": (ebnf_lark, self.guided_grammar),
            "structural_tag": (structural_tag_lark, self.structural_tag),
        }
        yield from ((field, each) for field, each in guided.items() if each[1] is not None)


def _structured_constraints(given: StructuredOutputs) -> list[Constraint]:
    kinds: list[Constraint] = [
        (_schema_lark, given.json_schema),
        (json_lark, {"type": "object"} if given.json_object else None),
        (regex_lark, given.regex),
        (choice_lark, given.choice),
        (ebnf_lark, given.grammar),
        (structural_tag_lark, given.structural_tag),
    ]
    return [each for each in kinds if each[1] is not None] or [(_refuse_kind, given)]


def _refuse_kind(given: StructuredOutputs) -> str:
    message = "structured_outputs needs json, json_object, regex, choice, grammar or structural_tag"
    raise RequestError("structured_outputs", message)


def _format_lark(form: ResponseFormat) -> str:
    match form:
        case ResponseFormat(type="json_schema", json_schema=JsonSchemaFormat(json_schema=schema)):
            return json_lark(schema)
        case ResponseFormat(type="json_object") | ResponseFormat(type="json", bare_schema=dict()):
            return json_lark(form.bare_schema)
        case ResponseFormat(type="regex", regex=str(pattern)):
            return regex_lark(pattern)
        case ResponseFormat(type="ebnf", ebnf=str(text)):
            return ebnf_lark(text)
    needed = "schema" if form.type == "json" else form.type
    raise RequestError("response_format", f"a response_format of type {form.type} needs {needed}")


def _schema_lark(schema: JsonObject | str) -> str:
    return json_lark(parse_schema(schema) if isinstance(schema, str) else schema)
