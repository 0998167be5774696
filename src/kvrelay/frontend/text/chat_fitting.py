"""Sees to it that a template shows every part of a conversation, or else refuses the request.

A template is a program, and what it drops can depend on the whole conversation. So it is run on a copy in which each
part has a label, and the labels are looked for in what it writes.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from kvrelay.errors import RequestError
from kvrelay.frontend.formats.dialect import Dialect
from kvrelay.frontend.text import chat_rewrites as rewrites
from kvrelay.frontend.text.chat import Chat, ChatMessage, TemplateMessages

Render = Callable[[Chat], str]
Rewrite = Callable[[Chat], Chat]

_LABEL = re.compile(r"kvrelaypart(\d+)x")
_TOOLS, _CALLS, _RESULTS, _SYSTEM = "tools", "tool calls", "tool messages", "system messages"


def fit_to_template(chat: Chat, dialect: Dialect, render: Render) -> Chat:
    """`chat` itself, if the template shows all of it."""
    calls_as_text = partial(rewrites.with_calls_as_text, style=dialect.call_style)
    if any(_is_unknown(message, dialect) for message in chat.messages):
        chat = calls_as_text(chat)
    chat, dropped = _accepted(chat, render, calls_as_text)
    remedies: list[tuple[str, Rewrite]] = [
        (_CALLS, rewrites.with_one_call_a_turn),
        (_CALLS, calls_as_text),
        (_RESULTS, calls_as_text),
        (_TOOLS, rewrites.with_tools_in_system_field),
        (_TOOLS, partial(rewrites.with_tools_as_text, style=dialect.call_style)),
        (_SYSTEM, partial(rewrites.with_system_as_user, keeps_first=True)),
        (_SYSTEM, partial(rewrites.with_system_as_user, keeps_first=False)),
    ]
    for kind, rewrite in remedies:
        if kind in dropped:
            with suppress(RequestError):
                if kind not in (left := _dropped(rewritten := rewrite(chat), render)):
                    chat, dropped = rewritten, left
    if dropped:
        field = "tools" if dropped == {_TOOLS} else "messages"
        raise RequestError(field, f"this model's chat template would leave out {' and '.join(sorted(dropped))}")
    return chat


def spaces_replies(render: Render, *, reads_images: bool) -> bool:
    """Whether the template writes a space between the generation prompt and the text of a reply."""
    exchange = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Yes"}]
    messages = TemplateMessages(exchange, reads_images=reads_images).messages
    try:
        asked = render(Chat(messages[:1]))
        answered = render(Chat(messages, add_generation_prompt=False))
    except RequestError:
        return False
    return answered.startswith(f"{asked} Yes")


def _is_unknown(message: ChatMessage, dialect: Dialect) -> bool:
    """A template that knows nothing of tools may well print a result, but under a role that the model never saw."""
    if "tool_calls" in message:
        return not dialect.reads("tool_calls")
    return message["role"] == "tool" and not dialect.reads("tool")


def _accepted(chat: Chat, render: Render, last_resort: Rewrite) -> tuple[Chat, set[str]]:
    """Calls are the model's and the server's own work, so the client is not to blame for their form."""
    try:
        return chat, _dropped(chat, render)
    except RequestError:
        mild = (rewrites.with_short_ids, rewrites.with_object_arguments, rewrites.with_one_call_a_turn)
        for rewrite in (*mild, last_resort):
            if (rewritten := rewrite(chat)).messages != chat.messages:
                chat = rewritten
                with suppress(RequestError):
                    return chat, _dropped(chat, render)
        raise


def _dropped(chat: Chat, render: Render) -> set[str]:
    """The kinds of part of which the template leaves any out."""
    labels = _Labels()
    messages = list(map(labels.message, chat.messages))
    tools = [labels.named(tool, _TOOLS) for tool in chat.tools]
    shown = set(_LABEL.findall(render(replace(chat, messages=messages, tools=tools))))
    return {kind for number, kind in enumerate(labels.kinds) if str(number) not in shown}


class _Labels:
    def __init__(self) -> None:
        self.kinds: list[str] = []

    def message(self, message: ChatMessage) -> ChatMessage:
        labelled, kind = dict(message), f"{message['role']} messages"
        if isinstance(message.get("tools"), str):
            labelled["tools"] = self._text(message["tools"], _TOOLS)
        if "tool_calls" in message:
            # Llama's and Mistral's templates omit what the model said beside a call, as it was trained.
            labelled["tool_calls"] = [self.named(call, _CALLS) for call in message["tool_calls"]]
        elif isinstance(content := message["content"], str):
            labelled["content"] = self._text(content, kind)
        else:
            parts = ({**part, "text": self._text(part["text"], kind)} if "text" in part else part for part in content)
            labelled["content"] = list(parts)
        return labelled

    def named(self, holder: Mapping[str, Any], kind: str) -> Mapping[str, Any]:
        function = holder["function"]
        return {**holder, "function": {**function, "name": self._text(function["name"], kind)}}

    def _text(self, text: str, kind: str) -> str:
        if not text:
            return text
        self.kinds.append(kind)
        return f"{text}kvrelaypart{len(self.kinds) - 1}x"
