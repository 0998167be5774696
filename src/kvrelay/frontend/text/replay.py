"""Shows a template the replies of earlier turns in such a way that it writes them as the model did.

A template writes a call anew from its parsed arguments, with spacing of its own. One other byte would lose the hit from
there on. So it is given a stand-in, which is then replaced by what the model wrote.
"""

import json
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from kvrelay.frontend.formats.call_ids import Habit, habit_of
from kvrelay.frontend.formats.families import PLAIN_JSON
from kvrelay.frontend.formats.json_text import member_texts, parse_object
from kvrelay.frontend.formats.reply_format import Dialect
from kvrelay.frontend.formats.spelling import CallFormat, TaggedArguments, WrittenCall, fill, to_json
from kvrelay.frontend.text.chat import ARGUMENTS_TEXT, Chat, ChatMessage, Render

Call = Mapping[str, Any]


def render_as_written(chat: Chat, dialect: Dialect, render: Render) -> str:
    """The messages are as `for_template` gives them."""
    messages = [with_thought_placed(message, dialect) for message in chat.messages]
    stand_ins = _StandIns(dialect)
    text = stand_ins.replaced(render(replace(chat, messages=list(map(stand_ins.message, messages)))))
    if text is None:  # this template does not write arguments as its format has them
        return render(replace(chat, messages=[_with_plain_calls(message, dialect) for message in messages]))
    return text


def with_thought_placed(message: ChatMessage, dialect: Dialect) -> ChatMessage:
    thought, content = message.get("reasoning_content"), message["content"]
    if not (thought and isinstance(thought, str) and dialect.thought and message["role"] == "assistant"):
        return message
    if dialect.thought_place not in ("part", "content"):
        return {**message, dialect.thought_place: thought}
    if dialect.thought_place == "part":
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        rest = {key: value for key, value in message.items() if key != "reasoning_content"}
        return {**rest, "content": [{"type": "thinking", "thinking": thought}, *parts]}
    written = f"{dialect.thought.opening}\n{thought}\n{dialect.thought.closing}\n\n"
    return {**message, "content": written + content} if isinstance(content, str) else message


def calls_as_text(calls: list[Call], form: CallFormat) -> str:
    """For a template that cannot write them."""

    def written(call: Call) -> WrittenCall:
        arguments = call["function"]["arguments"]
        if form.arguments is None:
            text = _json_as_written(call, form)
        else:
            text = form.write_arguments(arguments if isinstance(arguments, Mapping) else {"arguments": arguments})
        return WrittenCall(call["function"]["name"], text, str(call.get("id", "")).rpartition(":")[2])

    return _spelling(calls[0], form).write(list(map(written, calls))) if calls else ""


def _habit(call: Call, form: CallFormat) -> Habit | None:
    return habit_of(call.get("id"), len(form.spellings))


def _spelling(call: Call, form: CallFormat) -> CallFormat:
    return form.spellings[(_habit(call, form) or Habit()).spelling]


def _json_as_written(call: Call, form: CallFormat) -> str:
    """A call from another server keeps its template's spelling, as no KV of it can be here."""
    arguments, text, habit = call["function"]["arguments"], call.get(ARGUMENTS_TEXT), _habit(call, form)
    if isinstance(arguments, str):
        return arguments
    if habit is None:
        return str(text if text and "$id" in form.call else to_json(arguments))
    spaced, compact = to_json(arguments), json.dumps(arguments, ensure_ascii=False, separators=(",", ":"), default=str)
    may_be_rewritten = not text or text in (spaced, compact)
    return (compact if habit.is_compact else spaced) if may_be_rewritten else str(text)


def _with_arguments(call: Call, arguments: object) -> Call:
    plain = {key: value for key, value in call.items() if key != ARGUMENTS_TEXT}
    return {**plain, "function": {**call["function"], "arguments": arguments}}


def _with_plain_calls(message: ChatMessage, dialect: Dialect) -> ChatMessage:
    def plain(call: Call) -> Call:
        if not dialect.takes_text_arguments:
            return _with_arguments(call, call["function"]["arguments"])
        form = dialect.calls or PLAIN_JSON
        given = None if _habit(call, form) else call.get(ARGUMENTS_TEXT)
        return _with_arguments(call, given or _json_as_written(call, form))

    return {**message, "tool_calls": list(map(plain, message["tool_calls"]))} if "tool_calls" in message else message


@dataclass(frozen=True, slots=True)
class _Original:
    text: str
    templates_head: str = ""
    models_head: str = ""


class _StandIns:
    """Each is an object with one key, which no user can guess."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect, self._form = dialect, dialect.calls or PLAIN_JSON
        self._key = f"kvrelay{secrets.token_hex(8)}x"
        self._originals: list[_Original] = []

    def message(self, message: ChatMessage) -> ChatMessage:
        if "tool_calls" not in message or self._dialect.takes_text_arguments:
            return _with_plain_calls(message, self._dialect)
        first, *rest = message["tool_calls"]
        aside = self._aside(message)
        calls = [self._call(first, aside), *map(self._call, rest)]
        return {**message, "tool_calls": calls, **({"content": ""} if aside else {})}

    def replaced(self, text: str) -> str | None:
        """None if a stand-in is written in a way that is not known."""
        if not self._originals:
            return text
        pieces = re.split(rf"""\{{\s*["']{self._key}["']:\s*(\d+)\s*\}}""", text)
        for place in range(1, len(pieces), 2):
            original, before = self._originals[int(pieces[place])], pieces[place - 1]
            if not before.endswith(original.templates_head):
                return None
            pieces[place - 1] = before.removesuffix(original.templates_head) + original.models_head
            pieces[place] = original.text
        return None if self._key in (whole := "".join(pieces)) else whole

    def _aside(self, message: ChatMessage) -> str:
        """gpt-oss's template takes the content beside a call for a thought, and refuses to have both."""
        thought, content = self._dialect.thought, message["content"]
        is_misread = message.get("reasoning_content") or _habit(message["tool_calls"][0], self._form)
        if not (thought and thought.channels and content and is_misread):
            return ""
        return f"{thought.channels.aside}{content}{thought.closing}"

    def _call(self, call: Call, aside: str = "") -> Call:
        form, name, arguments = self._form, call["function"]["name"], call["function"]["arguments"]
        if isinstance(form.arguments, TaggedArguments):
            return _with_arguments(call, self._values(call))
        # Where the template writes ids, results refer to them, so a spelling without one will not do.
        spelling = form if form.follows_prose else _spelling(call, form)
        text = _json_as_written(call, form)
        if form.arguments or (spelling is form and not aside and (text == to_json(arguments) or text is arguments)):
            return _with_arguments(call, arguments)
        if spelling is form and not aside:
            return _with_arguments(call, self._stand_in(_Original(text)))
        heads = (each.opening + fill(each.head, name=name) for each in (form, spelling))
        return _with_arguments(call, self._stand_in(_Original(text, next(heads), aside + next(heads))))

    def _values(self, call: Call) -> object:
        """Text stays as it is in any case, but a number, a list or an object can be spelt in several ways."""
        arguments, text = call["function"]["arguments"], call.get(ARGUMENTS_TEXT)
        if not (_habit(call, self._form) and text == _json_as_written(call, self._form) and parse_object(str(text))):
            return arguments
        texts = member_texts(str(text))
        return {
            key: value
            if isinstance(value, str) or texts.get(key) in (None, to_json(value))
            else self._stand_in(_Original(texts[key]))
            for key, value in arguments.items()
        }

    def _stand_in(self, original: _Original) -> dict[str, int]:
        self._originals.append(original)
        return {self._key: len(self._originals) - 1}
