"""The JSON of one choice of a reply, with its logprobs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol

import msgspec

from kvrelay.core.request import Logprobs
from kvrelay.frontend.generation import Delta, Generation
from kvrelay.frontend.text.detokenizer import Detokenizer
from kvrelay.frontend.text.tokenizer import Tokenizer
from kvrelay.server.events import Arguments, Call, End, Event, Text, Thought, events_of
from kvrelay.server.fields import JsonObject
from kvrelay.server.logprobs import LOWEST_LOGPROB, finite
from kvrelay.server.spellings import byte_lists_of, texts_of

_Scored = tuple[int, Logprobs | None, int]
"""A token, its logprobs and its offset. A prompt's first token has no logprobs, since nothing predicts it."""


class Choice(Protocol):
    num_tokens: int
    num_reasoning_tokens: int
    shows_tokens: bool

    def add(self, deltas: Sequence[Delta], generation: Generation) -> JsonObject:
        """What these add to the choice: all of it at once, or a chunk. Give it each delta once, in order."""


@dataclass(frozen=True, slots=True)
class Echo:
    text: str
    offsets: list[int]
    """Of each of the prompt's tokens."""
    is_all: bool
    """The reply has nothing after it."""


def echo_of(prompt: str | None, tokens: list[int], tokenizer: Tokenizer, *, is_all: bool) -> Echo:
    detokenizer = Detokenizer(tokenizer.decoder(None), ())
    pieces = list(map(detokenizer.add, tokens))
    decoded = "".join(pieces) + detokenizer.pending_text()
    text = decoded if prompt is None else prompt
    added = len(decoded) - len(text)  # such as a BOS token, which the client did not write
    starts = accumulate(map(len, pieces[:-1]), initial=0)
    return Echo(text, [max(0, start - added) for start in starts], is_all)


class CompletionChoice:
    num_reasoning_tokens = 0
    shows_tokens = True

    def __init__(self, tokenizer: Tokenizer, echo: Echo | None) -> None:
        self.num_tokens = 0
        self._tokenizer = tokenizer
        self._echo = echo

    def add(self, deltas: Sequence[Delta], generation: Generation) -> JsonObject:
        echo = None if self.num_tokens else self._echo
        finish_reason = deltas[-1].finish_reason
        if echo and echo.is_all:
            deltas, finish_reason = [], "length"
        self.num_tokens += len(deltas)
        count = generation.request.params.logprobs
        return {
            "text": (echo.text if echo else "") + "".join([delta.text for delta in deltas]),
            "logprobs": None if count is None else self._logprobs(echo, deltas, generation, count),
            "finish_reason": finish_reason,
        }

    def _logprobs(self, echo: Echo | None, deltas: Sequence[Delta], generation: Generation, count: int) -> JsonObject:
        start = len(self._echo.text) if self._echo else 0
        scored: list[_Scored] = [(delta.token, delta.logprobs, start + delta.offset) for delta in deltas]
        if echo:
            scored[:0] = zip(
                generation.request.prompt, (None, *(generation.prompt_logprobs or ())), echo.offsets, strict=False
            )
        return _completion_logprobs(self._tokenizer, scored, count)


class ChatChoice:
    def __init__(self, tokenizer: Tokenizer, *, is_streamed: bool, hides_thought: bool) -> None:
        self.shows_tokens = not hides_thought  # logprobs and ids would spell it out
        self._hides_thought = hides_thought
        self.num_tokens = 0
        self.num_reasoning_tokens = 0
        self._tokenizer = tokenizer
        self._is_streamed = is_streamed

    def add(self, deltas: Sequence[Delta], generation: Generation) -> JsonObject:
        role = {} if self.num_tokens else {"role": "assistant"}
        self.num_tokens += len(deltas)
        if len(deltas) == 1 and _is_only_content(delta := deltas[0]):  # nearly every chunk of a stream
            message, finish_reason = {"content": delta.parts.content}, None
        else:
            self.num_reasoning_tokens += sum(delta.is_reasoning for delta in deltas)
            events = list(events_of(deltas, generation))
            message = self._message(events)
            finish_reason = next((event.reason for event in events if isinstance(event, End)), None)
        return {
            "delta" if self._is_streamed else "message": role | message,
            "logprobs": _chat_logprobs(self._tokenizer, deltas) if deltas[0].logprobs and self.shows_tokens else None,
            "finish_reason": finish_reason,
        }

    def _message(self, events: Sequence[Event]) -> JsonObject:
        message: JsonObject = {}
        calls: dict[int, JsonObject] = {}
        for event in events:
            match event:
                case Thought(text) if not self._hides_thought:  # clients look for one name or the other
                    message |= {"reasoning_content": text, "reasoning": text}
                case Text(text):
                    message["content"] = text
                case Call(index, call_id, name):
                    calls[index] = {"id": call_id, "type": "function", "function": {"name": name, "arguments": ""}}
                case Arguments(index, text):
                    calls.setdefault(index, {"function": {}})["function"]["arguments"] = text
        if not calls:
            return {"content": "", **message}
        listed = [{"index": index, **call} if self._is_streamed else call for index, call in calls.items()]
        return {"content": None, **message, "tool_calls": listed}


def _is_only_content(delta: Delta) -> bool:
    return not (delta.is_reasoning or delta.parts.reasoning or delta.parts.calls or delta.finish_reason)


class _Entry(msgspec.Struct, gc=False):
    token: str
    logprob: float
    bytes: msgspec.Raw


class _ChosenEntry(_Entry, gc=False):
    top_logprobs: list[_Entry]


def _chat_logprobs(tokenizer: Tokenizer, deltas: Sequence[Delta]) -> JsonObject:
    texts, byte_lists, content = texts_of(tokenizer), byte_lists_of(tokenizer), []
    for delta in deltas:
        if logprobs := delta.logprobs:
            top = [
                _Entry(texts[each], value if value > LOWEST_LOGPROB else LOWEST_LOGPROB, byte_lists[each])
                for each, value in logprobs.top
            ]
            content.append(_ChosenEntry(texts[delta.token], finite(logprobs.chosen), byte_lists[delta.token], top))
    return {"content": content}


def _completion_logprobs(tokenizer: Tokenizer, scored: Iterable[_Scored], count: int) -> JsonObject:
    texts, tokens, chosen, tops, offsets = texts_of(tokenizer), [], [], [], []
    for token, logprobs, offset in scored:
        own = top = None
        if logprobs:
            top = {
                texts[each]: value if value > LOWEST_LOGPROB else LOWEST_LOGPROB for each, value in logprobs.top[:count]
            }
            own = top[texts[token]] = finite(logprobs.chosen)
        tokens.append(texts[token])
        chosen.append(own)
        tops.append(top)
        offsets.append(offset)
    return {"tokens": tokens, "token_logprobs": chosen, "top_logprobs": tops, "text_offset": offsets}
