"""Other ways to say the same conversation, for a template that refuses or drops a part of it.

Each takes messages as `TemplateMessages` gives them, and changes none in place.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from hashlib import blake2b
from itertools import takewhile
from typing import Any

from kvrelay.frontend.formats.dialect import CALL_CLOSE, CALL_ID_CHARS, CALL_OPEN, CallStyle
from kvrelay.frontend.text.chat import Chat, ChatMessage


def with_short_ids(chat: Chat) -> Chat:
    """A conversation may have begun on a server whose ids are longer. An id maps to the same in every turn."""

    def shortened(fields: Mapping[str, Any], key: str) -> dict[str, Any]:
        given = fields.get(key)
        if not isinstance(given, str) or (len(given) == CALL_ID_CHARS and given.isalnum()):
            return dict(fields)
        return {**fields, key: blake2b(given.encode(errors="replace")).hexdigest()[:CALL_ID_CHARS]}

    messages = [shortened(message, "tool_call_id") for message in chat.messages]
    for message in messages:
        if "tool_calls" in message:
            message["tool_calls"] = [shortened(call, "id") for call in message["tool_calls"]]
    return replace(chat, messages=messages)


def with_object_arguments(chat: Chat) -> Chat:
    """The arguments of a call that was cut short are text, and some templates can only walk an object."""

    def wrapped(call: Mapping[str, Any]) -> Mapping[str, Any]:
        if isinstance(arguments := call["function"]["arguments"], Mapping):
            return call
        return {**call, "function": {**call["function"], "arguments": {"arguments": arguments}}}

    messages = [
        {**each, "tool_calls": list(map(wrapped, each["tool_calls"]))} if "tool_calls" in each else each
        for each in chat.messages
    ]
    return replace(chat, messages=messages)


def with_one_call_a_turn(chat: Chat) -> Chat:
    """Each call is followed by its result: the one with its id, or else the next in order."""
    messages: list[ChatMessage] = []
    unread = list(reversed(chat.messages))
    while unread:
        message = unread.pop()
        if len(calls := message.get("tool_calls", ())) < 2:
            messages.append(message)
            continue
        results = list(takewhile(lambda each: each["role"] == "tool", reversed(unread)))
        del unread[len(unread) - len(results) :]
        places = {str(call.get("id")): place for place, call in enumerate(calls) if call.get("id")}
        turns: list[list[ChatMessage]] = [[{"role": "assistant", "content": "", "tool_calls": [c]}] for c in calls]
        turns[0] = [{**message, "tool_calls": calls[:1]}]
        for place, result in enumerate(results):
            turns[places.get(str(result.get("tool_call_id")), min(place, len(calls) - 1))].append(result)
        messages += (each for turn in turns for each in turn)
    return replace(chat, messages=messages)


def with_calls_as_text(chat: Chat, style: CallStyle | None) -> Chat:
    """Calls are spelt as the model wrote them, and results come from the user, in one turn."""
    messages: list[ChatMessage] = []
    follows_result = False
    for message in chat.messages:
        role, content = message["role"], message["content"]
        if role == "tool":
            content = _joined("Tool result:", content, gap="\n")
        if role in ("tool", "user") and follows_result:
            messages[-1] = {"role": "user", "content": _joined(messages[-1]["content"], content)}
        elif role == "tool":
            messages.append({"role": "user", "content": content})
        else:
            plain = dict(message)
            calls = (call["function"] for call in plain.pop("tool_calls", ()))
            spelt = "\n".join(_call_text(call["name"], _json(call["arguments"]), style) for call in calls)
            messages.append({**plain, "content": _joined(content, spelt, gap="\n")})
        follows_result = role == "tool"
    return replace(chat, messages=messages)


def with_tools_in_system_field(chat: Chat) -> Chat:
    """Phi-4-mini's template reads them only there, as JSON text."""
    first, *rest = chat.messages
    if first["role"] != "system":
        first, rest = {"role": "system", "content": ""}, [first, *rest]
    listed = _json([tool["function"] for tool in chat.tools])
    return replace(chat, messages=[{**first, "tools": listed}, *rest], tools=[])


def with_tools_as_text(chat: Chat, style: CallStyle | None) -> Chat:
    """At the start of the first message, since a new system message would displace the template's own."""
    listed = "\n".join(_json(tool["function"]) for tool in chat.tools)
    text = f"You have these tools:\n{listed}\nTo call one, write:\n{_call_text('NAME', '{...}', style)}"
    first, *rest = chat.messages
    return replace(chat, messages=[{**first, "content": _joined(text, first["content"])}, *rest], tools=[])


def with_system_as_user(chat: Chat, *, keeps_first: bool) -> Chat:
    """Its text joins a user's message that it stands beside, so that turns still alternate."""
    messages: list[ChatMessage] = []
    follows_system = False
    for place, message in enumerate(chat.messages):
        moves = message["role"] == "system" and not (keeps_first and place == 0)
        joins = moves or (follows_system and message["role"] == "user")
        if joins and messages and messages[-1]["role"] == "user":
            messages[-1] = {**messages[-1], "content": _joined(messages[-1]["content"], message["content"])}
        else:
            messages.append({**message, "role": "user"} if moves else message)
        follows_system = moves
    return replace(chat, messages=messages)


def _call_text(name: str, arguments: str, style: CallStyle | None) -> str:
    if style == "hermes":
        return f'{CALL_OPEN}\n{{"name": {_json(name)}, "arguments": {arguments}}}\n{CALL_CLOSE}'
    return f'{{"name": {_json(name)}, "parameters": {arguments}}}'


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _joined(first: Any, second: Any, gap: str = "\n\n") -> Any:
    """Each is a text, or a list of parts. Texts that meet become one part, as some templates show only one."""
    if isinstance(first, str) and isinstance(second, str):
        return gap.join(filter(None, (first, second)))
    before, after = ([{"type": "text", "text": each}] if isinstance(each, str) else each for each in (first, second))
    if before and after and "text" in before[-1] and "text" in after[0]:
        return [*before[:-1], {"type": "text", "text": _joined(before[-1]["text"], after[0]["text"], gap)}, *after[1:]]
    return [*before, *after] if first and second else first or second
