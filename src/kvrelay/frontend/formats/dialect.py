"""How a model writes its thoughts and its tool calls, as told by its chat template."""

import re
from dataclasses import dataclass
from typing import Literal

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"
MARKERS = (THINK_OPEN, THINK_CLOSE, CALL_OPEN, CALL_CLOSE, PYTHON_TAG)
"""A model writes these within its turn, and none of them begins or ends one."""
CALL_ID_CHARS = 9
"""Mistral's templates take ids of just so many letters and digits, and no other template minds."""

CallStyle = Literal["hermes", "llama3"]
"""Hermes (and Qwen) put `{"name", "arguments"}` between tags. Llama 3's whole reply is `{"name", "parameters"}`."""

Thinking = Literal["no", "may_begin", "begun"]
"""Where a prompt leaves the model."""

Opening = Literal["continues", "new", "after_space"]
"""Whether a reply's text goes on from the prompt's, is a new text, or is one that the template puts a space before."""


@dataclass(frozen=True, slots=True)
class Dialect:
    template: str

    def reads(self, name: str) -> bool:
        """Whether a variable, or a message's field, can change the prompt."""
        return name in self.template

    @property
    def thinks(self) -> bool:
        return THINK_CLOSE in self.template

    @property
    def thinking_switch(self) -> str | None:
        """The variable that turns thought on and off: Qwen's and GLM's, or DeepSeek's."""
        if self.reads("enable_thinking"):
            return "enable_thinking"
        return "thinking" if re.search(r"\sthinking is (not )?defined", self.template) else None

    @property
    def call_style(self) -> CallStyle | None:
        # GLM and Qwen3-Coder use the same tags, with XML between them.
        if CALL_OPEN in self.template and not any(tag in self.template for tag in ("<arg_key>", "<function=")):
            return "hermes"
        if "ipython" in self.template and "parameters" in self.template:
            return "llama3"
        return None

    def thinking_after(self, prompt: str, begun_reply: str = "") -> Thinking:
        """`begun_reply` is the end of `prompt`, if the model is to go on with a message."""
        if not self.thinks:
            return "no"
        end = prompt.rstrip()
        if end.endswith(THINK_OPEN) or begun_reply.rfind(THINK_OPEN) > begun_reply.rfind(THINK_CLOSE):
            return "begun"
        return "no" if begun_reply or end.endswith(THINK_CLOSE) else "may_begin"
