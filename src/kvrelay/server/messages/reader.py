"""Reads Anthropic's content blocks into a transcript."""

import json
import re
from collections.abc import Sequence

from kvrelay.errors import RequestError
from kvrelay.server.fields import TTL_MS
from kvrelay.server.messages import blocks
from kvrelay.server.transcript import Transcript, unpack_thought

UNPARSED_INPUT = "INVALID_JSON"
"""The one key of the input of a call that the model broke off. It holds the text that was written."""

_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
"""Claude Code puts this first. It means nothing to the model, and changes, which would lose every hit."""


class BlockReader:
    def __init__(self, tools: Sequence[blocks.ToolDefinition]) -> None:
        self.transcript = Transcript()
        self.added: dict[str, blocks.ToolDefinition] = {}
        """Tools that the messages bring in. Each is shown where it comes, so that the prompt's start stays a hit."""
        self.removed: set[str] = set()
        self._tools: dict[str, blocks.ToolDefinition] = {}
        for tool in tools:
            if self._tools.setdefault(tool.name, tool) is not tool:
                raise RequestError("tools", f"two tools have the name {tool.name}")

    def read_system(self, system: Sequence[blocks.TextBlock]) -> None:
        for block in system:
            if text := _BILLING_LINE.sub("", block.text):
                self.transcript.turn("system")
                self.transcript.text(text)
            self.keep(block.cache_control)
        for tool in self._tools.values():  # most templates show them after the system prompt
            self.keep(tool.cache_control)

    def read_messages(self, messages: Sequence[blocks.Message]) -> None:
        last_user = max((place for place, each in enumerate(messages) if each.role == "user"), default=0)
        for place, message in enumerate(messages):
            if message.role == "system" and message.clear_at == "next_user_message" and place < last_user:
                continue
            if not message.content and message.role != "system":
                self.transcript.turn(message.role)
            for block in message.content:
                if not isinstance(block, blocks.ToolResultBlock):
                    self.transcript.turn(message.role)
                self._read(block)

    def keep(self, control: blocks.CacheControl | None) -> None:
        if control:
            self.transcript.keep(TTL_MS[control.ttl])

    def _read(self, block: blocks.Block) -> None:
        transcript = self.transcript
        match block:
            case blocks.TextBlock():
                transcript.text(block.text)
            case blocks.ImageBlock():
                transcript.image(block.source.url)
            case blocks.ThinkingBlock():
                transcript.thought(block.thinking or unpack_thought(block.signature))
            case blocks.ToolUseBlock():
                unparsed = block.input.get(UNPARSED_INPUT) if len(block.input) == 1 else None
                transcript.call(block.id, block.name, unparsed if isinstance(unparsed, str) else block.input)
            case blocks.ToolResultBlock():
                transcript.result(block.tool_use_id)
                self._read_all(
                    ["The call failed."] if block.is_error or block.status == "failed" else [], block.content
                )
            case blocks.DocumentBlock(source=blocks.TextSource(data=text)):
                self._read_all([block.title, block.context, text], [])
            case blocks.DocumentBlock(source=blocks.ContentSource(content=content)):
                self._read_all([block.title, block.context], content)
            case blocks.SearchResultBlock():
                self._read_all([block.title, block.source], block.content)
            case blocks.ToolReferenceBlock(tool_name=name) | blocks.ToolAdditionBlock(tool=blocks.NamedTool(name=name)):
                self._add_tool(self._tool(name))
            case blocks.ToolAdditionBlock(tool=blocks.DefinedTool(definition=tool)):
                self._add_tool(tool)
            case blocks.ToolRemovalBlock(tool=tool_to_remove):
                self.removed.add(tool_to_remove.name)
                transcript.text(f"The tool {tool_to_remove.name} can no longer be called.")
        self.keep(block.cache_control)

    def _read_all(self, texts: Sequence[str], inner: Sequence[blocks.Block]) -> None:
        for text in texts:
            self.transcript.text(text)
        for block in inner:
            self._read(block)

    def _tool(self, name: str) -> blocks.ToolDefinition:
        if (tool := self.added.get(name) or self._tools.get(name)) is None:
            raise RequestError("messages", f"a tool_reference names {name[:200]}, which is not among the tools")
        return tool

    def _add_tool(self, tool: blocks.ToolDefinition) -> None:
        """A definition is shown once, or many references to a long one would make a prompt far longer than the body."""
        is_shown = tool is self.added.get(tool.name) or (tool is self._tools.get(tool.name) and not tool.defer_loading)
        shown = tool.name if is_shown else json.dumps(tool.function(), ensure_ascii=False)
        self.transcript.text(f"This tool can now be called: {shown}")
        self.added[tool.name] = tool
        self.removed.discard(tool.name)
