"""The structure of a reply: reasoning, tool calls, schemas and grammars."""
