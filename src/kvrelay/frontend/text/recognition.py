"""Finds out how a model writes, by having its chat template write a thought and a call."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar, get_args

from kvrelay.config.settings import Settings
from kvrelay.errors import ConfigError, RequestError
from kvrelay.frontend.formats.families import CALL_FORMATS, THOUGHT_FORMATS
from kvrelay.frontend.formats.reply_format import ALL, Dialect, Newlines, ReplyFormat, ThoughtPlace, Tool
from kvrelay.frontend.formats.reply_parser import ReplyParser
from kvrelay.frontend.formats.spelling import MARKER, CallFormat, ThoughtFormat, WrittenCall, fill, to_json
from kvrelay.frontend.text.chat import Chat, ChatMessage, Render
from kvrelay.frontend.text.replay import with_thought_placed

T = TypeVar("T")

MAX_TEMPLATE_BYTES = 1 << 20

_THOUGHT, _CONTENT, _NAME, _ID = "kvrelaythought", "kvrelaycontent", "kvrelaytool", "123456789"
_ARGUMENTS = {"key": "value"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "A tool", "parameters": _PARAMETERS}}]
_QUESTION = {"role": "user", "content": "Hello"}
_THINKING_ON = {"enable_thinking": True, "thinking": True}
_HARMONY_EFFORTS = ("low", "medium", "high")
"""gpt-oss was trained on these, though its template prints any word."""


@dataclass(frozen=True, slots=True)
class Overrides:
    """What the operator has chosen in place of the model's own."""

    template: str | None = None
    calls: tuple[CallFormat, ...] = ()
    thought: ThoughtFormat | None = None

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(
            None if settings.chat_template is None else _read_template(settings.chat_template),
            _named("tool_call_parser", settings.tool_call_parser, CALL_FORMATS) or (),
            _named("reasoning_parser", settings.reasoning_parser, THOUGHT_FORMATS),
        )


def _named(setting: str, name: str | None, known: Mapping[str, T]) -> T | None:
    if name is None:
        return None
    if (key := name.replace("-", "_")) not in known:  # TensorRT-LLM has deepseek-r1
        raise ConfigError(f"{setting} {name!r} is not known; these are: {', '.join(sorted(known))}")
    return known[key]


def _read_template(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEMPLATE_BYTES + 1)
        if not data.strip() or len(data) > MAX_TEMPLATE_BYTES:
            raise ConfigError(f"the chat_template {path} must have 1 to {MAX_TEMPLATE_BYTES} bytes")
        return data.decode()
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"cannot read the chat_template {path}: {error}") from None


def recognise(template: str, render: Render, overrides: Overrides) -> Dialect:
    trial = _Trial(render)
    thought = overrides.thought or next((each for each in THOUGHT_FORMATS.values() if _shows(template, each)), None)
    candidates = overrides.calls or [each for formats in CALL_FORMATS.values() for each in formats]
    signed = (each for each in candidates if each.sign and each.sign in template and trial.agrees_with(each))
    calls = trial.written_format(candidates) or next(signed, None) or next(iter(overrides.calls), None)
    dialect = Dialect(
        template,
        thought,
        calls,
        takes_text_arguments=trial.takes_text_arguments,
        takes_later_system=trial.takes_later_system(),
    )
    dialect = replace(dialect, thought_place=trial.thought_place(dialect))
    efforts = tuple(filter(trial.takes_effort, dialect.efforts)) if dialect.reads("reasoning_effort") else ()
    if efforts and thought and thought.channels:
        efforts = _HARMONY_EFFORTS
    return replace(dialect, newlines=trial.newlines(dialect), efforts=efforts or dialect.efforts)


def turn_markers(render: Render, dialect: Dialect) -> frozenset[str]:
    """What the template writes around a system message and a question, and the model does not write in a reply."""
    markers: set[str] = set()
    for messages in ([_QUESTION], [{"role": "system", "content": _CONTENT}, _QUESTION]):
        with suppress(RequestError):
            markers.update(MARKER.findall(render(Chat(messages))))
    return frozenset(markers - dialect.markers_within_turn)


def _shows(template: str, thought: ThoughtFormat) -> bool:
    return thought.opening in template or (thought.closing in template and not thought.channels)


class _Trial:
    def __init__(self, render: Render) -> None:
        self._render = render
        self.takes_text_arguments = False
        self.writes_calls = self._has_call(self._turn())
        if not self.writes_calls:
            self.takes_text_arguments = True
            self.takes_text_arguments = self.writes_calls = self._has_call(self._turn())

    def written_format(self, candidates: Iterable[CallFormat]) -> CallFormat | None:
        """One that the template spells to the letter, or failing that, but for whitespace and the kind of quote."""
        ids = {each: fill(each.client_id, name=_NAME, id=_ID) for each in candidates}
        turns = {call_id: self._turn(call_id=call_id) for call_id in set(ids.values())}
        for simplify in (str, lambda text: "".join(text.replace("'", '"').replace(f":{_ID}", ":0").split())):
            for each, call_id in ids.items():
                call = each.write([WrittenCall(_NAME, each.write_arguments(_ARGUMENTS), _ID)])
                if simplify(call) in simplify(turns[call_id]):
                    return each
        return None

    def agrees_with(self, calls: CallFormat) -> bool:
        """Whether the template writes no call, or one that this format's parser understands."""
        parser = ReplyParser(ReplyFormat(dialect=Dialect("", None, calls), tools=(Tool(_NAME),)))
        parser.feed(self._turn().partition(_QUESTION["content"])[2], is_last=True)
        return parser.made_calls or not self.writes_calls

    def thought_place(self, dialect: Dialect) -> ThoughtPlace:
        """Many templates keep a thought only until the user speaks again, and some only beside no call."""
        if dialect.thought is None:
            return dialect.thought_place
        shown = re.compile(rf"{re.escape(dialect.thought.opening)}\s*{_THOUGHT}")
        prompts = [self._text(Chat([_QUESTION], _THINKING_ON, tools)) for tools in (_TOOLS, ())]
        places: tuple[ThoughtPlace, ...] = get_args(ThoughtPlace)
        for place in places:
            for prompt, text in zip(
                prompts, self._replies(replace(dialect, thought_place=place), _THOUGHT, ""), strict=True
            ):
                # Any template prints content, even behind an empty thought of its own.
                if shown.search(text) and (place != "content" or text.startswith(prompt)):
                    return place
        return dialect.thought_place

    def newlines(self, dialect: Dialect) -> Newlines:
        """Those that the template writes around a text, where it also keeps the text's own."""
        bare, padded = (self._replies(dialect, f"{gap}{_THOUGHT}{gap}", f"{gap}{_CONTENT}{gap}") for gap in ("", "\n"))

        def count(pattern: str, replies: Sequence[int]) -> int:
            for reply in replies:
                found = [re.search(pattern, each[reply]) for each in (bare, padded)]
                if found[0] and found[1]:
                    return len(found[0][1]) if len(found[1][1]) > len(found[0][1]) else ALL
            return ALL

        closing = re.escape(dialect.thought.closing) if dialect.thought else "(?!)"
        return Newlines(
            before_thought=count(f"(\n*){_THOUGHT}", (0, 1)),
            after_thought=count(f"{_THOUGHT}(\n*)", (0, 1)),
            before_content=count(f"{closing}(\n*){_CONTENT}", (0, 1)),
            before_calls=count(f"{_CONTENT}(\n*)", (0,)) if self.writes_calls else 1,
            before_reply=max(map(self._newlines_before_reply, (_THINKING_ON, dict.fromkeys(_THINKING_ON, False)))),
        )

    def takes_later_system(self) -> bool:
        later = [{"role": role, "content": _CONTENT} for role in ("system", "assistant", "user")]
        return bool(self._text(Chat([_QUESTION, *later])))

    def takes_effort(self, effort: str) -> bool:
        return bool(self._text(Chat([_QUESTION], {"reasoning_effort": effort})))

    def _newlines_before_reply(self, variables: Mapping[str, Any]) -> int:
        reply = self._turn(variables=variables).removeprefix(self._text(Chat([_QUESTION], variables, _TOOLS)))
        return len(reply) - len(reply.lstrip("\n"))

    def _replies(self, dialect: Dialect, thought: str, content: str) -> tuple[str, str]:
        """One with a call, and one without."""
        reply = {"role": "assistant", "content": content, "reasoning_content": thought}
        answer = with_thought_placed({**reply, "content": content or _CONTENT}, dialect)
        return self._turn(with_thought_placed(reply, dialect)), self._text(
            Chat([_QUESTION, answer, _QUESTION], _THINKING_ON)
        )

    def _turn(
        self, reply: ChatMessage | None = None, call_id: str = _ID, variables: Mapping[str, Any] = _THINKING_ON
    ) -> str:
        function = {"name": _NAME, "arguments": to_json(_ARGUMENTS) if self.takes_text_arguments else _ARGUMENTS}
        calls: list[Any] = [{"id": call_id, "type": "function", "function": function}]
        reply = {**(reply or {"role": "assistant", "content": ""}), "tool_calls": calls}
        result = {"role": "tool", "tool_call_id": call_id, "content": "Done"}
        return self._text(Chat([_QUESTION, reply, result], variables, _TOOLS))

    def _has_call(self, turn: str) -> bool:
        return _NAME in turn.partition(_QUESTION["content"])[2]

    def _text(self, chat: Chat) -> str:
        with suppress(RequestError):
            return self._render(chat)
        return ""
