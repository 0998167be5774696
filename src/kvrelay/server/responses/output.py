"""The output items of a response, each with the events that build it."""

from collections.abc import Iterator, Sequence

from pydantic_core import from_json

from kvrelay.server.fields import JsonObject
from kvrelay.server.responses.tools import CUSTOM_INPUT
from kvrelay.server.transcript import pack_thought


class OutputItem:
    """Its events lack what every item's have: the item's id and place."""

    id_prefix: str

    def __init__(self) -> None:
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def document(self, *, is_over: bool) -> JsonObject:
        raise NotImplementedError

    def begin(self) -> Iterator[JsonObject]:
        yield from ()

    def add(self, text: str) -> Iterator[JsonObject]:
        self._pieces.append(text)
        yield from ()

    def end(self, *, is_whole: bool) -> Iterator[JsonObject]:
        raise NotImplementedError


class _OnePart(OutputItem):
    part_type: str

    def begin(self) -> Iterator[JsonObject]:
        yield {"type": "response.content_part.added", "content_index": 0, "part": self._part()}

    def add(self, text: str) -> Iterator[JsonObject]:
        self._pieces.append(text)
        yield {"type": f"response.{self.part_type}.delta", "content_index": 0, "delta": text}

    def end(self, *, is_whole: bool) -> Iterator[JsonObject]:
        part = self._part()
        fields: JsonObject = {name: part[name] for name in ("text", "logprobs") if name in part}
        yield {"type": f"response.{self.part_type}.done", "content_index": 0, **fields}
        yield {"type": "response.content_part.done", "content_index": 0, "part": part}

    def _part(self) -> JsonObject:
        return {"type": self.part_type, "text": self.text}


class ReasoningItem(_OnePart):
    id_prefix, part_type = "rs", "reasoning_text"

    def __init__(self, *, is_packed_too: bool) -> None:
        super().__init__()
        self._is_packed_too = is_packed_too

    def document(self, *, is_over: bool) -> JsonObject:
        packed = {"encrypted_content": pack_thought(self.text)} if is_over and self._is_packed_too else {}
        return {"type": "reasoning", "summary": [], "content": [self._part()] if is_over else [], **packed}


class MessageItem(_OnePart):
    id_prefix, part_type = "msg", "output_text"

    def __init__(self) -> None:
        super().__init__()
        self._logprobs: list[JsonObject] = []

    def document(self, *, is_over: bool) -> JsonObject:
        return {"type": "message", "role": "assistant", "content": [self._part()] if is_over else []}

    def add(self, text: str, logprobs: Sequence[JsonObject] = ()) -> Iterator[JsonObject]:
        self._logprobs += logprobs
        return (event | {"logprobs": logprobs} for event in super().add(text))

    def _part(self) -> JsonObject:
        return super()._part() | {"annotations": [], "logprobs": list(self._logprobs)}


class CallItem(OutputItem):
    def __init__(self, call_id: str, name: str, namespace: str | None) -> None:
        super().__init__()
        self._call = {"call_id": call_id, "name": name, **({"namespace": namespace} if namespace else {})}


class FunctionCallItem(CallItem):
    id_prefix = "fc"

    def document(self, *, is_over: bool) -> JsonObject:
        return {"type": "function_call", **self._call, "arguments": self.text}

    def add(self, text: str) -> Iterator[JsonObject]:
        self._pieces.append(text)
        yield {"type": "response.function_call_arguments.delta", "delta": text}

    def end(self, *, is_whole: bool) -> Iterator[JsonObject]:
        if is_whole:
            yield {"type": "response.function_call_arguments.done", "name": self._call["name"], "arguments": self.text}


class CustomCallItem(CallItem):
    """The model writes its input inside JSON, so it is sent in one piece, once that can be read."""

    id_prefix = "ctc"

    def document(self, *, is_over: bool) -> JsonObject:
        return {"type": "custom_tool_call", **self._call, "input": self._input()}

    def end(self, *, is_whole: bool) -> Iterator[JsonObject]:
        yield {"type": "response.custom_tool_call_input.delta", "delta": self._input()}
        if is_whole:
            yield {"type": "response.custom_tool_call_input.done", "input": self._input()}

    def _input(self) -> str:
        """All that the model wrote, if that is not the one text that it was asked for."""
        try:
            arguments = from_json(self.text)
        except ValueError:
            return self.text
        given = arguments.get(CUSTOM_INPUT) if isinstance(arguments, dict) and len(arguments) == 1 else None
        return given if isinstance(given, str) else self.text
