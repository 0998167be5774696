"""Sees to it that a template shows every part of a conversation, or else refuses the request.

A template is a program, and what it drops can depend on the whole conversation. So it is run on a copy in which each
part has a label, and the labels are looked for in what it writes.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from hashlib import blake2b
from itertools import takewhile
from typing import Any, Literal, get_args

from kvrelay.errors import RequestError
from kvrelay.frontend.formats.call_ids import CALL_ID_CHARS
from kvrelay.frontend.formats.families import PLAIN_JSON
from kvrelay.frontend.formats.reply_format import Dialect
from kvrelay.frontend.formats.schemas import properties_of
from kvrelay.frontend.formats.spelling import CallFormat, WrittenCall, to_json
from kvrelay.frontend.text.chat import ARGUMENTS_TEXT, Chat, ChatMessage, Render, for_template
from kvrelay.frontend.text.replay import calls_as_text

Rewrite = Callable[[Chat], Chat]
Folded = Literal["after_results", "later", "all"]
"""Which system messages become part of another message."""

_LABEL = re.compile(r"kvrelaypart(\d+)x")
_TOOLS, _CALLS, _RESULTS, _SYSTEM = "tools", "tool calls", "tool messages", "system messages"
_DOCUMENTS = "documents"


def fit_to_template(chat: Chat, dialect: Dialect, render: Render) -> Chat:
    """`chat` itself, if the template shows all of it. Its messages are as `for_template` gives them."""
    form = dialect.calls or PLAIN_JSON
    as_text = partial(_with_calls_as_text, form=form)
    if not dialect.takes_later_system:  # even where it would pass, since in the next turn it would not
        chat = _with_system_folded(chat, "later")
    if any(_is_unknown(message, dialect) for message in chat.messages):
        chat = as_text(chat)
    try:
        dropped = _dropped(chat, render)
    except RequestError:
        chat, dropped = _accepted(_with_accepted_tools(chat, render, form), render, as_text)
    remedies: list[tuple[str, Rewrite]] = [
        (_CALLS, _with_one_call_a_turn),
        (_CALLS, as_text),
        (_RESULTS, as_text),
        (_TOOLS, _with_tools_in_system_field),
        (_TOOLS, partial(_with_tools_as_text, form=form)),
        (_DOCUMENTS, _with_documents_as_text),
        (_SYSTEM, partial(_with_system_folded, which="later")),
        (_SYSTEM, partial(_with_system_folded, which="all")),
    ]
    for kind, rewrite in remedies:
        if kind in dropped:
            with suppress(RequestError):
                if kind not in (left := _dropped(rewritten := rewrite(chat), render)):
                    chat, dropped = rewritten, left
    if dropped:
        field = min(dropped) if dropped in ({_TOOLS}, {_DOCUMENTS}) else "messages"
        raise RequestError(field, f"this model's chat template would leave out {' and '.join(sorted(dropped))}")
    return chat


def spaces_replies(render: Render, *, needs_parts: bool) -> bool:
    """Whether the template writes a space between the generation prompt and the text of a reply."""
    exchange = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Yes"}]
    messages = [for_template(message, reads_images=False, needs_parts=needs_parts) for message in exchange]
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


def _with_accepted_tools(chat: Chat, render: Render, form: CallFormat) -> Chat:
    """Many templates fail on a tool that is valid. They are tried without the messages, so that all turns agree."""

    def accepts(tools: Sequence[Mapping[str, Any]]) -> bool:
        with suppress(RequestError):
            return bool(render(Chat([{"role": "user", "content": "Hello"}], chat.variables, tools)))
        return False

    if accepts(chat.tools) or not accepts(()):
        return chat
    mended = [{**tool, "function": _mended(tool["function"])} for tool in chat.tools]
    return replace(chat, tools=mended) if accepts(mended) else _with_tools_as_text(chat, form)


def _mended(function: Mapping[str, Any]) -> dict[str, Any]:
    """Templates take it that nothing is left out, and gpt-oss's that the default among choices is text."""

    def with_text_default(schema: Any) -> Any:
        match schema:
            case {"default": default} if not isinstance(default, str) and ("enum" in schema or "oneOf" in schema):
                return {**schema, "default": to_json(default)}
        return schema

    parameters = function.get("parameters") or {"type": "object"}
    properties = {name: with_text_default(schema) for name, schema in properties_of(parameters).items()}
    description = function.get("description") or ""
    return {**function, "description": description, "parameters": {**parameters, "properties": properties}}


def _accepted(chat: Chat, render: Render, last_resort: Rewrite) -> tuple[Chat, set[str]]:
    """Calls are the model's and the server's own work, and agents put system messages anywhere, for any model."""
    try:
        return chat, _dropped(chat, render)
    except RequestError:
        for rewritten in _ever_plainer(chat, last_resort):
            with suppress(RequestError):
                return rewritten, _dropped(rewritten, render)
        raise


def _ever_plainer(chat: Chat, last_resort: Rewrite) -> Iterator[Chat]:
    """Other forms of `chat`. Each is also tried with ever fewer system messages."""
    tried = [chat.messages]
    for rewrite in (replace, _with_short_ids, _with_object_arguments, _with_one_call_a_turn, last_resort):
        chat = rewrite(chat)
        for each in (chat, *(_with_system_folded(chat, which) for which in get_args(Folded))):
            if each.messages not in tried:
                tried.append(each.messages)
                yield each


def _dropped(chat: Chat, render: Render) -> set[str]:
    """The kinds of part of which the template leaves any out."""
    labels = _Labels()
    messages = list(map(labels.message, chat.messages))
    tools = [labels.named(tool, _TOOLS) for tool in chat.tools]
    documents = list(map(labels.document, chat.documents))
    text = render(replace(chat, messages=messages, tools=tools, documents=documents))
    places = {int(label[1]): label.start() for label in _LABEL.finditer(text)}
    dropped = {kind for number, kind in enumerate(labels.kinds) if number not in places}
    return dropped | {_SYSTEM} if _moves_system_up(labels.kinds, places) else dropped


def _moves_system_up(kinds: list[str], places: Mapping[int, int]) -> bool:
    """DeepSeek's templates gather all system messages at the top, so each new one would lose the whole hit."""
    latest = -1
    for number, kind in enumerate(kinds):
        if kind not in (_SYSTEM, _TOOLS, _DOCUMENTS):
            latest = max(latest, places.get(number, -1))
        elif kind == _SYSTEM and places.get(number, latest) < latest:
            return True
    return False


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

    def document(self, document: Mapping[str, str]) -> Mapping[str, str]:
        """Its longest field counts as the document, since templates differ in which others they show."""
        key = max(document, key=lambda key: len(document[key]), default=None)
        return document if key is None else {**document, key: self._text(document[key], _DOCUMENTS)}

    def _text(self, text: str, kind: str) -> str:
        if not text:
            return text
        self.kinds.append(kind)
        return f"{text}kvrelaypart{len(self.kinds) - 1}x"


# The rewrites: other ways to say the same conversation. None changes a message in place.


def _with_short_ids(chat: Chat) -> Chat:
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


def _with_object_arguments(chat: Chat) -> Chat:
    """The arguments of a call that was cut short are text, and some templates can only walk an object."""

    def wrapped(call: Mapping[str, Any]) -> Mapping[str, Any]:
        if isinstance(arguments := call["function"]["arguments"], Mapping):
            return call
        return {**call, "function": {**call["function"], "arguments": {"arguments": arguments}}, ARGUMENTS_TEXT: None}

    messages = [
        {**each, "tool_calls": list(map(wrapped, each["tool_calls"]))} if "tool_calls" in each else each
        for each in chat.messages
    ]
    return replace(chat, messages=messages)


def _with_one_call_a_turn(chat: Chat) -> Chat:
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


def _with_calls_as_text(chat: Chat, form: CallFormat) -> Chat:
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
            spelt = calls_as_text(plain.pop("tool_calls", []), form)
            messages.append({**plain, "content": _joined(content, spelt, gap="\n")})
        follows_result = role == "tool"
    return replace(chat, messages=messages)


def _with_tools_in_system_field(chat: Chat) -> Chat:
    """Phi-4-mini's template reads them only there, as JSON text."""
    first, *rest = chat.messages
    if first["role"] != "system":
        first, rest = {"role": "system", "content": ""}, [first, *rest]
    listed = to_json([tool["function"] for tool in chat.tools])
    return replace(chat, messages=[{**first, "tools": listed}, *rest], tools=[])


def _with_tools_as_text(chat: Chat, form: CallFormat) -> Chat:
    listed = "\n".join(to_json(tool["function"]) for tool in chat.tools)
    example = WrittenCall("NAME", form.arguments.write({"KEY": "VALUE"}) if form.arguments else "{...}", "0")
    return _with_preface(
        replace(chat, tools=[]), f"You have these tools:\n{listed}\nTo call one, write:\n{form.write([example])}"
    )


def _with_documents_as_text(chat: Chat) -> Chat:
    listed = ("\n".join(f"{key}: {value}" for key, value in each.items()) for each in chat.documents)
    return _with_preface(replace(chat, documents=()), "\n\n".join(["You have these documents:", *listed]))


def _with_preface(chat: Chat, text: str) -> Chat:
    """At the start of the first message, since a new system message would displace the template's own."""
    first, *rest = chat.messages
    return replace(chat, messages=[{**first, "content": _joined(text, first["content"])}, *rest])


def _with_system_folded(chat: Chat, which: Folded) -> Chat:
    """Its text joins a user's message beside it, or a result before it, so that turns still alternate."""
    messages: list[ChatMessage] = []
    follows_system = False
    for place, message in enumerate(chat.messages):
        follows_result = bool(messages) and messages[-1]["role"] == "tool"
        moves = (
            message["role"] == "system" and {"after_results": follows_result, "later": place > 0, "all": True}[which]
        )
        joins = moves or (follows_system and message["role"] == "user")
        if joins and messages and messages[-1]["role"] in (("user", "tool") if moves else ("user",)):
            messages[-1] = {**messages[-1], "content": _joined(messages[-1]["content"], message["content"])}
        else:
            messages.append({**message, "role": "user"} if moves else message)
        follows_system = moves
    return replace(chat, messages=messages)


def _joined(first: Any, second: Any, gap: str = "\n\n") -> Any:
    """Each is a text, or a list of parts. Texts that meet become one part, as some templates show only one."""
    if isinstance(first, str) and isinstance(second, str):
        return gap.join(filter(None, (first, second)))
    before, after = ([{"type": "text", "text": each}] if isinstance(each, str) else each for each in (first, second))
    if before and after and "text" in before[-1] and "text" in after[0]:
        return [*before[:-1], {"type": "text", "text": _joined(before[-1]["text"], after[0]["text"], gap)}, *after[1:]]
    return [*before, *after] if first and second else first or second
