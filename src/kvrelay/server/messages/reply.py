"""A reply as Anthropic's message, and as the events that build it."""

import secrets
from collections.abc import Iterator

from pydantic_core import from_json

from kvrelay.server.events import Arguments, Call, CallEnd, End, Event, Text, Thought
from kvrelay.server.fields import TTL_MS, JsonObject
from kvrelay.server.messages.body import MessagesBody
from kvrelay.server.messages.reader import UNPARSED_INPUT
from kvrelay.server.transcript import pack_thought
from kvrelay.server.turns import Turn

PIECES_PER_PING = 64
"""While a thought is not shown, so that the stream does not look dead."""


class MessageReply:
    def __init__(self, model: str, body: MessagesBody, turn: Turn) -> None:
        self._head = {"id": f"msg_{secrets.token_hex(16)}", "type": "message", "role": "assistant", "model": model}
        self._body, self._turn = body, turn
        self._shows_thought = body.thinking is None or body.thinking.display != "omitted"
        self._ending: JsonObject = {"stop_reason": None, "stop_sequence": None}
        self._blocks: list[JsonObject] = []
        self._open: JsonObject = {}
        self._pieces: list[str] = []

    def begin(self) -> Iterator[JsonObject]:
        yield {"type": "message_start", "message": self.whole()}

    def add(self, event: Event) -> Iterator[JsonObject]:
        match event:
            case Thought(text):
                yield from self._continue({"type": "thinking", "thinking": "", "signature": ""}, text)
                if self._shows_thought:
                    yield self._delta("thinking_delta", thinking=text)
                elif len(self._pieces) % PIECES_PER_PING == 0:
                    yield {"type": "ping"}
            case Text(text):
                yield from self._continue({"type": "text", "text": ""}, text)
                yield self._delta("text_delta", text=text)
            case Call(_, call_id, name):
                yield from self._start({"type": "tool_use", "id": call_id, "name": name, "input": {}})
            case Arguments(_, text):
                self._pieces.append(text)
                yield self._delta("input_json_delta", partial_json=text)
            case CallEnd():
                yield from self._stop(is_whole_call=True)
            case End():
                yield from self._stop()
                self._ending = {"stop_reason": self._stop_reason(event), "stop_sequence": event.stop_string}
                yield {"type": "message_delta", "delta": self._ending, "usage": self._usage()}
                yield {"type": "message_stop"}

    def whole(self) -> JsonObject:
        return {**self._head, "content": list(self._blocks), **self._ending, "usage": self._usage()}

    def _continue(self, block: JsonObject, text: str) -> Iterator[JsonObject]:
        if self._open.get("type") != block["type"]:
            yield from self._start(block)
        self._pieces.append(text)

    def _start(self, block: JsonObject) -> Iterator[JsonObject]:
        yield from self._stop()
        self._open, self._pieces = block, []
        yield {"type": "content_block_start", "index": len(self._blocks), "content_block": block}

    def _delta(self, kind: str, **fields: str) -> JsonObject:
        return {"type": "content_block_delta", "index": len(self._blocks), "delta": {"type": kind, **fields}}

    def _stop(self, *, is_whole_call: bool = False) -> Iterator[JsonObject]:
        block, self._open, text = self._open, {}, "".join(self._pieces)
        match block.get("type"):
            case None:
                return
            case "thinking":
                shown, hidden = (text, "") if self._shows_thought else ("", text)
                block = block | {"thinking": shown, "signature": pack_thought(hidden)}
                yield self._delta("signature_delta", signature=block["signature"])
            case "text":
                block = block | {"text": text}
            case _:
                block = block | {"input": _input(text) if is_whole_call else {UNPARSED_INPUT: text}}
        yield {"type": "content_block_stop", "index": len(self._blocks)}
        self._blocks.append(block)

    def _stop_reason(self, end: End) -> str:
        if end.reason == "length":
            is_cut_short = self._turn.usage.completion_tokens < self._body.max_tokens
            return "model_context_window_exceeded" if is_cut_short else "max_tokens"
        return "tool_use" if end.reason == "tool_calls" else "stop_sequence" if end.stop_string else "end_turn"

    def _usage(self) -> JsonObject:
        """Anthropic's three counts of input add up to the prompt."""
        used, kept = self._turn.usage, self._turn.kept_tokens
        created, briefly = sum(kept.values()), kept.get(TTL_MS["5m"], 0)
        return {
            "input_tokens": used.prompt_tokens - used.cached_tokens - created,
            "cache_read_input_tokens": used.cached_tokens,
            "cache_creation_input_tokens": created,
            "cache_creation": {"ephemeral_5m_input_tokens": briefly, "ephemeral_1h_input_tokens": created - briefly},
            "input_tokens_details": used.prompt_details(),
            "output_tokens": used.completion_tokens,
            "output_tokens_details": {"thinking_tokens": used.reasoning_tokens},
        }


def _input(arguments: str) -> JsonObject:
    try:
        parsed = from_json(arguments or "{}", allow_inf_nan=False)
    except ValueError:
        parsed = None
    return parsed if isinstance(parsed, dict) else {UNPARSED_INPUT: arguments}
