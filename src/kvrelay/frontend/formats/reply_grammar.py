"""The grammar that holds a chat reply to its format: free thought, and then tool calls or an answer."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kvrelay.errors import RequestError
from kvrelay.frontend.formats.argument_grammar import arguments_rule
from kvrelay.frontend.formats.grammars import lark_grammar
from kvrelay.frontend.formats.lark_writer import (
    ANY_TEXT,
    ANYTHING,
    AddedToken,
    LarkWriter,
    any_of,
    escape,
    regex_rule,
    without,
)
from kvrelay.frontend.formats.loose_schemas import outline, without_hard_patterns
from kvrelay.frontend.formats.reply_format import ReplyFormat, Tool
from kvrelay.frontend.formats.spelling import CallFormat, Channels, fill

_GAP = r'"\n"? "\n"?'
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


def reply_grammar(form: ReplyFormat, added_token: AddedToken) -> str | None:
    """None if the model is free. `added_token` gives the id of a marker that the tokenizer keeps in one piece."""
    restricts_calls = any(tool.strict or not tool.allowed or not form.parallel_calls for tool in form.tools)
    if form.answer is None and not form.must_call and not restricts_calls:
        return None
    try:
        return _grammar(_loosened(form, without_hard_patterns), added_token)
    except RequestError:
        if not form.must_call or all(tool.strict for tool in form.allowed_tools):
            raise
    return _grammar(_loosened(form, outline), added_token)


def _grammar(form: ReplyFormat, added_token: AddedToken) -> str:
    lark = _Writer(form, added_token).lark()
    return lark_grammar(lark) if form.answer is None or form.must_call else lark_grammar(lark, answer=form.answer)


class _Writer:
    def __init__(self, form: ReplyFormat, added_token: AddedToken) -> None:
        self._form = form
        self._lark = LarkWriter(added_token)
        self._arguments = {tool.name: self._arguments_of(tool) for tool in form.allowed_tools}

    def lark(self) -> str:
        form, thought = self._form, self._form.thought
        start = '"\\n"? ' * form.dialect.newlines.before_reply
        if form.thinking == "no":
            return self._lark.lark(start + self._reply())
        gap, reply = ("", self._messages(thought.channels)) if thought.channels else (_GAP, self._reply())
        rest = f"{self._lark.text_through(thought.closing)} {gap}"
        if form.thinking == "begun":
            return self._lark.lark(f"{rest} {reply}")
        return self._lark.lark(f"{start}({self._lark.text(thought.opening)} {rest})? {reply}")

    def _reply(self) -> str:
        form = self._form
        if form.must_call:
            return self._calls(after_prose=False)
        content = "@answer" if form.answer is not None else f"{self._prose()}?"
        return any_of([content, self._calls(after_prose=form.answer is None)]) if form.allowed_tools else content

    def _messages(self, channels: Channels) -> str:
        form, lark = self._form, self._lark
        if form.must_call:
            return self._calls(after_prose=False)
        if form.answer is not None:
            content, aside = "@answer", ""
        else:
            content = f"{lark.terminal(ANY_TEXT)}?"
            aside = f"({lark.text(channels.aside)} {lark.text_through(form.thought.closing)})?"
        answer = f"{lark.text(channels.answer)} {content}"
        return any_of([answer, f"{aside} {self._calls(after_prose=False)}"]) if form.allowed_tools else answer

    def _prose(self) -> str:
        """Any text in which the parser would find no call."""
        calls = self._form.calls
        if calls.follows_prose:
            return self._lark.terminal(f"{ANY_TEXT} & {without([calls.trigger])}")
        names = "|".join(escape(tool.name) for tool in self._form.tools)
        openings = "|".join(escape(each.opening.strip()) for each in calls.spellings)
        head = rf'\{{{ANYTHING}"name"\s*:\s*"({names})"' if calls.is_object else rf"({names})\s*\("
        return self._lark.terminal(f"{ANY_TEXT} & ~" + regex_rule(rf"\s*({openings})\s*{head}{ANYTHING}"))

    def _calls(self, *, after_prose: bool) -> str:
        calls = self._form.calls
        if not calls.follows_prose:
            return any_of(self._section(each, each.opening, after_prose) for each in calls.spellings)
        trigger = self._lark.text_through(calls.trigger) if after_prose else self._lark.text(calls.trigger)
        return f"{trigger} {self._section(calls, calls.opening.removeprefix(calls.trigger))}"

    def _section(self, calls: CallFormat, opening: str, rivals_prose: bool = False) -> str:
        words, more = self._lark.words, ""
        if calls.between is not None and self._form.parallel_calls:
            more = f"({words(calls.between)} {self._call(calls)})*"
        return f"{self._call(calls, opening, rivals_prose)} {more} {words(calls.closing)}"

    def _call(self, calls: CallFormat, opening: str = "", rivals_prose: bool = False) -> str:
        """A head is one terminal with its opening, so that it outlasts prose that begins alike."""
        layout = (opening + calls.head).lstrip("\n")
        newlines = self._lark.words((opening + calls.head).removesuffix(layout))

        def call(name: str) -> str:
            head = self._with_id(calls, fill(layout, name=name), self._lark.text)
            if rivals_prose and "<[" not in head:
                head = self._lark.terminal(f"{_GAP} {head}")
            return f"{head} {self._arguments[name]}"

        tail = self._with_id(calls, calls.tail, self._lark.words)
        return f"{newlines} {self._lark.rule(any_of(map(call, self._arguments)))} {tail}"

    def _with_id(self, calls: CallFormat, layout: str, spell: Callable[[str], str]) -> str:
        return f" /{calls.id_pattern}/ ".join(map(spell, layout.split("$id")))

    def _arguments_of(self, tool: Tool) -> str:
        is_checked = tool.strict or self._form.must_call
        schema = {**(tool.parameters or _NO_PARAMETERS), "type": "object"} if is_checked else None
        return arguments_rule(self._lark, self._form.calls.arguments, schema, strict=tool.strict)


def _loosened(form: ReplyFormat, loosen: Callable[[Any], Any]) -> ReplyFormat:
    """The schemas of tools that are not strict lose what llguidance cannot enforce."""

    def loose(tool: Tool) -> Tool:
        if tool.strict or not tool.parameters:
            return tool
        return replace(tool, parameters={**loosen(tool.parameters), "type": "object"})

    return replace(form, tools=tuple(map(loose, form.tools))) if form.must_call else form
