"""The tools of a request to `/v1/responses`. A model knows only functions, so each becomes one."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, field_validator

from kvrelay.errors import RequestError
from kvrelay.server.conversation import MAX_TOOLS, TOOL_NAME, ToolChoice
from kvrelay.server.fields import Fields, JsonObject, or_else

CUSTOM_INPUT = "input"
"""The one parameter of the function that stands for a custom tool."""

_TOOLS = Field(max_length=MAX_TOOLS, fail_fast=True)
Name = Annotated[str, Field(pattern=TOOL_NAME)]


class FunctionTool(Fields):
    type: Literal["function"]
    name: Name
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None

    def arguments(self) -> JsonObject:
        return {"parameters": self.parameters, "strict": self.strict}


class AnyText(Fields):
    type: Literal["text"]


class Grammar(Fields):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(Fields):
    type: Literal["custom"]
    name: Name
    description: str | None = None
    format: Annotated[AnyText | Grammar, Field(discriminator="type")] = AnyText(type="text")

    def arguments(self) -> JsonObject:
        """The input is written as a JSON string. A pattern can be enforced there, and a Lark grammar only shown."""
        text = {"type": "string"}
        match self.format:
            case Grammar(syntax="regex", definition=pattern):
                text["pattern"] = f"^(?:{pattern})$"
            case Grammar(definition=lark):
                text["description"] = f"Text that follows this Lark grammar:\n{lark}"
        schema = {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
        return {"parameters": schema | {"additionalProperties": False}, "strict": "pattern" in text}


class Namespace(Fields):
    type: Literal["namespace"]
    name: Name
    description: str = ""
    tools: Annotated[list[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]], _TOOLS]


class Offered(NamedTuple):
    tool: FunctionTool | CustomTool
    namespace: Namespace | None = None

    @property
    def name(self) -> str:
        return full_name(self.namespace.name if self.namespace else None, self.tool.name)

    def function(self) -> JsonObject:
        """The first of a namespace's tools also has the description of them all."""
        shared = self.namespace.description if self.namespace and self.tool is self.namespace.tools[0] else ""
        description = "\n".join(filter(None, (shared, self.tool.description)))
        fields = {"name": self.name, "description": description, **self.tool.arguments()}
        return {name: value for name, value in fields.items() if value}


class NamedTool(Fields):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedTool], _TOOLS]


class ToolFields(Fields):
    tools: Annotated[list[Annotated[FunctionTool | CustomTool | Namespace, Field(discriminator="type")]], _TOOLS] = (
        Field(default_factory=list)
    )
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | NamedTool | AllowedTools,
        or_else("tool_choice", "none, auto, required, a function or custom tool by its name, or allowed_tools"),
    ] = "auto"
    parallel_tool_calls: bool = True

    @field_validator("tools", mode="before")
    @classmethod
    def _only_the_clients_own(cls, tools: Any) -> Any:
        if not isinstance(tools, list):
            return tools
        members = (each.get("tools") for each in tools if isinstance(each, dict))
        if sum(len(each) if isinstance(each, list) else 1 for each in members) > MAX_TOOLS:
            raise RequestError("tools", f"there may be at most {MAX_TOOLS} tools")
        return list(filter(_is_needed, tools))

    def offered(self) -> dict[str, Offered]:
        """By the name that the model knows each under."""
        offered: dict[str, Offered] = {}
        for each in self._all_tools():
            if offered.setdefault(each.name, each) is not each:
                raise RequestError("tools", f"two tools have the name {each.name}")
        return offered

    def calls(self) -> ToolChoice:
        parallel = self.parallel_tool_calls
        match self.tool_choice:
            case NamedTool(name=name, namespace=namespace):
                return ToolChoice(allowed=frozenset([full_name(namespace, name)]), must_call=True, parallel=False)
            case AllowedTools(mode=mode, tools=listed):
                names = frozenset(full_name(each.namespace, each.name) for each in listed)
                return ToolChoice(allowed=names, must_call=mode == "required", parallel=parallel)
            case "none":
                return ToolChoice(allowed=frozenset(), parallel=parallel)
        return ToolChoice(must_call=self.tool_choice == "required", parallel=parallel)

    def _all_tools(self) -> Iterator[Offered]:
        for tool in self.tools:
            yield from (Offered(each, tool) for each in tool.tools) if isinstance(tool, Namespace) else [Offered(tool)]


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _is_needed(tool: object) -> bool:
    """Codex offers a search that may not reach the web. It would read OpenAI's index, and here could find nothing."""
    match tool:
        case {"type": "web_search", "external_web_access": False}:
            return False
        case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
            message = f"tools: {kind[:100]} is one of OpenAI's own tools; only function and custom tools are supported"
            raise RequestError("tools", message)
    return True
