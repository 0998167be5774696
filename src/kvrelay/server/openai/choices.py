"""The JSON of one choice of a reply, with its logprobs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Protocol

from kvrelay.core.request import Logprobs
from kvrelay.frontend.generation import Delta, Generation
from kvrelay.frontend.text.detokenizer import Detokenizer
from kvrelay.frontend.text.tokenizer import Tokenizer
from kvrelay.server.events import Arguments, Call, End, Event, Text, Thought, events_of
from kvrelay.server.fields import JsonObject
from kvrelay.server.logprobs import finite, logprob_entry, spell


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
            "text": (echo.text if echo else "") + "".join(delta.text for delta in deltas),
            "logprobs": None if count is None else self._logprobs(echo, deltas, generation, count),
            "finish_reason": finish_reason,
        }

    def _logprobs(self, echo: Echo | None, deltas: Sequence[Delta], generation: Generation, count: int) -> JsonObject:
        prompt_scores = (None, *(generation.prompt_logprobs or ())) if echo else ()
        scored = list(map(_Scored, generation.request.prompt, prompt_scores, echo.offsets if echo else ()))
        start = len(self._echo.text) if self._echo else 0
        scored += (_Scored(delta.token, delta.logprobs, start + delta.offset) for delta in deltas)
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
        self.num_reasoning_tokens += sum(delta.is_reasoning for delta in deltas)
        events = list(events_of(deltas, generation))
        return {
            "delta" if self._is_streamed else "message": role | self._message(events),
            "logprobs": _chat_logprobs(self._tokenizer, deltas) if deltas[0].logprobs and self.shows_tokens else None,
            "finish_reason": next((event.reason for event in events if isinstance(event, End)), None),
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


class _Scored(NamedTuple):
    token: int
    logprobs: Logprobs | None
    """None for a prompt's first token, which nothing predicts."""
    offset: int


def _completion_logprobs(tokenizer: Tokenizer, scored: Sequence[_Scored], count: int) -> JsonObject:
    def top(token: int, logprobs: Logprobs) -> dict[str, float]:
        listed = (*logprobs.top[:count], (token, logprobs.chosen))
        return {spell(tokenizer, each): finite(value) for each, value in listed}

    return {
        "tokens": [spell(tokenizer, each.token) for each in scored],
        "token_logprobs": [each.logprobs and finite(each.logprobs.chosen) for each in scored],
        "top_logprobs": [each.logprobs and top(each.token, each.logprobs) for each in scored],
        "text_offset": [each.offset for each in scored],
    }


def _chat_logprobs(tokenizer: Tokenizer, deltas: Sequence[Delta]) -> JsonObject:
    return {"content": [logprob_entry(tokenizer, delta.token, delta.logprobs) for delta in deltas if delta.logprobs]}
