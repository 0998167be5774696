"""A reply as OpenAI's response, and as the events that build it."""

import time
from collections.abc import Callable, Iterable, Iterator
from itertools import count

from kvrelay.frontend.text.tokenizer import Tokenizer
from kvrelay.server.events import Arguments, Call, CallEnd, End, Event, Text, Thought
from kvrelay.server.fields import JsonObject
from kvrelay.server.logprobs import logprob_entry
from kvrelay.server.responses.body import ResponsesBody
from kvrelay.server.responses.output import (
    CallItem,
    CustomCallItem,
    FunctionCallItem,
    MessageItem,
    OutputItem,
    ReasoningItem,
)
from kvrelay.server.responses.tools import CustomTool
from kvrelay.server.turns import Turn
from kvrelay.web.response_ids import ResponseId


class ResponseReply:
    """`store` is given the finished response before the client is, and says whether it has kept it."""

    def __init__(
        self,
        response_id: ResponseId,
        model: str,
        body: ResponsesBody,
        tokenizer: Tokenizer,
        store: Callable[[JsonObject], bool] | None,
        turn: Turn,
    ) -> None:
        self._id, self._body, self._tokenizer, self._store, self._turn = response_id, body, tokenizer, store, turn
        self._tools = body.offered()
        self._numbers = count()
        self._output: list[JsonObject] = []
        self._open: OutputItem | None = None
        params = turn.generation.request.params
        self._response = {
            "id": str(response_id),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage", "completed_at")),
            **body.echo(),
            "temperature": float(params.temperature),
            "top_p": float(params.top_p),
            "store": store is not None,
        }

    def begin(self) -> Iterator[JsonObject]:
        kinds = ("response.created", "response.in_progress")
        return self._numbered({"type": kind, "response": self._response} for kind in kinds)

    def add(self, event: Event) -> Iterator[JsonObject]:
        return self._numbered(self._translate(event))

    def whole(self) -> JsonObject:
        return self._response

    def _translate(self, event: Event) -> Iterator[JsonObject]:
        match event:
            case Thought(text):
                if not isinstance(item := self._open, ReasoningItem):
                    item = ReasoningItem(is_packed_too="reasoning.encrypted_content" in self._body.include)
                    yield from self._start(item)
                yield from self._placed(item, item.add(text))
            case Text(text):
                if not isinstance(message := self._open, MessageItem):
                    yield from self._start(message := MessageItem())
                yield from self._placed(message, message.add(text, self._logprobs()))
            case Call(_, call_id, name):
                yield from self._start(self._call(call_id, name))
            case Arguments(_, text) if self._open:
                yield from self._placed(self._open, self._open.add(text))
            case CallEnd():
                yield from self._stop(is_whole=True)
            case End(reason):
                yield from self._end(is_cut=reason == "length" and not self._body.only_prompt)

    def _call(self, call_id: str, name: str) -> CallItem:
        if (offered := self._tools.get(name)) is None:
            return FunctionCallItem(call_id, name, None)
        kind = CustomCallItem if isinstance(offered.tool, CustomTool) else FunctionCallItem
        return kind(call_id, offered.tool.name, offered.namespace.name if offered.namespace else None)

    def _start(self, item: OutputItem) -> Iterator[JsonObject]:
        yield from self._stop(is_whole=not isinstance(self._open, CallItem))
        self._open = item
        document = {"id": self._id_of(item), **item.document(is_over=False), "status": "in_progress"}
        yield {"type": "response.output_item.added", "output_index": len(self._output), "item": document}
        yield from self._placed(item, item.begin())

    def _stop(self, *, is_whole: bool) -> Iterator[JsonObject]:
        item, self._open = self._open, None
        if item is None:
            return
        yield from self._placed(item, item.end(is_whole=is_whole))
        status = "completed" if is_whole else "incomplete"
        document = {"id": self._id_of(item), **item.document(is_over=True), "status": status}
        yield {"type": "response.output_item.done", "output_index": len(self._output), "item": document}
        self._output.append(document)

    def _end(self, *, is_cut: bool) -> Iterator[JsonObject]:
        has_said_nothing = not self._output and not isinstance(self._open, MessageItem | CallItem)
        if has_said_nothing and not is_cut and not self._body.only_prompt:
            yield from self._start(MessageItem())  # an agent that finds no message asks again
        yield from self._stop(is_whole=not is_cut and not isinstance(self._open, CallItem))
        status = "incomplete" if is_cut else "completed"
        ending = (
            {"incomplete_details": {"reason": "max_output_tokens"}} if is_cut else {"completed_at": int(time.time())}
        )
        self._response = self._response | ending | {"status": status, "output": self._output, "usage": self._usage()}
        self._response["store"] = self._store is not None and self._store(self._response)
        yield {"type": f"response.{status}", "response": self._response}

    def _id_of(self, item: OutputItem) -> str:
        return self._id.of_item(item.id_prefix, len(self._output))

    def _placed(self, item: OutputItem, events: Iterable[JsonObject]) -> Iterator[JsonObject]:
        place = {"item_id": self._id_of(item), "output_index": len(self._output)}
        return (event | place for event in events)

    def _numbered(self, events: Iterable[JsonObject]) -> Iterator[JsonObject]:
        return (event | {"sequence_number": next(self._numbers)} for event in events)

    def _logprobs(self) -> list[JsonObject]:
        said = (each for each in self._turn.deltas if not each.is_reasoning)
        return [logprob_entry(self._tokenizer, each.token, each.logprobs) for each in said if each.logprobs]

    def _usage(self) -> JsonObject:
        used = self._turn.usage
        return {
            "input_tokens": used.prompt_tokens,
            "input_tokens_details": used.prompt_details()
            | {"cache_write_tokens": sum(self._turn.kept_tokens.values())},
            "output_tokens": used.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": used.reasoning_tokens},
            "total_tokens": used.prompt_tokens + used.completion_tokens,
        }
