"""The tools that a chat request offers, and how free the model is to call them."""

from typing import Annotated, Literal

from pydantic import Field

from kvrelay.errors import RequestError
from kvrelay.frontend.formats.dialect import Dialect
from kvrelay.frontend.formats.reply_format import ReplyFormat, Tool
from kvrelay.server.fields import Fields, JsonObject, or_else

MAX_TOOLS = 1024

ToolList = Field(max_length=MAX_TOOLS, fail_fast=True)


class Function(Fields):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,256}$")]
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool = False


class FunctionTool(Fields):
    type: Literal["function"] = "function"
    function: Function

    def for_template(self) -> JsonObject:
        return {"type": self.type, "function": self.function.model_dump(exclude_unset=True)}


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Annotated[list[FunctionTool], ToolList]


class AllowedToolsChoice(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ToolFields(Fields):
    tools: Annotated[list[FunctionTool], ToolList] = Field(default_factory=list)
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | FunctionTool | AllowedToolsChoice,
        or_else("tool_choice", "none, auto, required, a function by its name, or allowed_tools"),
    ] = "auto"
    parallel_tool_calls: bool = True

    @property
    def must_call(self) -> bool:
        if isinstance(self.tool_choice, AllowedToolsChoice):
            return self.tool_choice.allowed_tools.mode == "required"
        return self.tool_choice not in ("none", "auto")

    def call_format(self, dialect: Dialect) -> ReplyFormat:
        allowed = self._allowed_names()
        if allowed and not self.must_call and dialect.call_style is None:
            message = "this model writes calls in neither Hermes's nor Llama 3's format; set tool_choice to required"
            raise RequestError("tool_choice", message)
        functions = [tool.function for tool in self.tools] if allowed or dialect.call_style else []
        return ReplyFormat(
            tools=tuple(Tool(each.name, each.parameters, each.strict, each.name in allowed) for each in functions),
            call_style=dialect.call_style or "llama3",  # plain JSON, which a grammar can draw from any model
            must_call=self.must_call,
            parallel_calls=self.parallel_tool_calls and not isinstance(self.tool_choice, FunctionTool),
        )

    def _allowed_names(self) -> set[str]:
        offered = {tool.function.name for tool in self.tools}
        match self.tool_choice:
            case FunctionTool(function=function):
                allowed = {function.name}
            case AllowedToolsChoice(allowed_tools=listed):
                allowed = {tool.function.name for tool in listed.tools}
            case _:
                allowed = set() if self.tool_choice == "none" else offered
        if unknown := allowed - offered:
            raise RequestError("tool_choice", f"tool_choice names {min(unknown)}, which is not among the tools")
        if self.must_call and not allowed:
            raise RequestError("tool_choice", "tool_choice asks for a call, but there is no tool to call")
        return allowed
