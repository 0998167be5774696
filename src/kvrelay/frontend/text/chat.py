"""A conversation in OpenAI's format, and the same as chat templates expect it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json

from kvrelay.errors import RequestError

ChatMessage = Mapping[str, Any]

ARGUMENTS_TEXT = "arguments_text"
"""Under this key, a call keeps its arguments as the client spelt them. No template sees it."""


@dataclass(frozen=True, slots=True)
class Chat:
    messages: Sequence[ChatMessage]
    variables: Mapping[str, Any] = field(default_factory=dict)
    tools: Sequence[Mapping[str, Any]] = ()
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    documents: Sequence[Mapping[str, str]] = ()


Render = Callable[[Chat], str]


def require_content(message: ChatMessage) -> None:
    """Or a misspelt key would have the model answer an empty question."""
    if "content" not in message and message.get("role") in ("system", "developer", "user"):
        raise RequestError("messages", f"a {message['role']} message needs content")


class _ImagePart(dict[str, str]):
    """To a template it is only `{"type": "image"}`. It carries its image, since messages may yet change places."""

    def __init__(self, image_source: object) -> None:
        super().__init__(type="image")
        self.image_source = image_source


def for_template(message: ChatMessage, *, reads_images: bool, needs_parts: bool = False) -> ChatMessage:
    """A template takes arguments as an object, and content as a string, or as parts with an image or `needs_parts`."""
    if not (isinstance(message, Mapping) and isinstance(role := message.get("role"), str)):
        raise RequestError("messages", "messages must be a list of dicts, each with a role")
    require_content(message)
    role = "system" if role == "developer" else role  # OpenAI's newer name, which templates lack
    plain = {**message, "role": role, "content": _content(message.get("content"), reads_images, needs_parts)}
    calls = plain.pop("tool_calls", None)  # some templates ask only whether the key is there
    return {**plain, "tool_calls": list(map(_call, calls))} if calls else plain


def text_of(message: ChatMessage) -> str:
    """Of a message as `for_template` gives it."""
    content = message["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def image_sources(messages: Sequence[ChatMessage]) -> list[object]:
    """Of messages as `for_template` gives them."""
    parts = (part for message in messages if not isinstance(message["content"], str) for part in message["content"])
    return [part.image_source for part in parts if isinstance(part, _ImagePart)]


def _content(content: object, reads_images: bool, needs_parts: bool) -> str | list[dict[str, str]]:
    if content is None or isinstance(content, str):
        content = [{"type": "text", "text": content or ""}]
    if not isinstance(content, list | tuple):
        raise RequestError("messages", "a message's content must be a string or a list of parts")
    parts = [_part(part, reads_images) for part in content]
    has_image = any(isinstance(part, _ImagePart) for part in parts)
    return parts if needs_parts or has_image else "\n".join(part["text"] for part in parts)


def _part(part: object, reads_images: bool) -> dict[str, str]:
    match part:
        case {"type": "text", "text": str(text)}:
            return {"type": "text", "text": text}
        case (
            {"type": "image_url", "image_url": {"url": source} | source}
            | {"type": "image", "image": source}
            | {"type": "image_pil", "image_pil": source}
        ):
            if not reads_images:
                raise RequestError("messages", "this model reads only text, and a message has an image")
            return _ImagePart(source)
        case {"type": "input_audio" | "audio_url" | "audio" | "video_url" | "video" as kind}:
            raise RequestError("messages", f"audio and video are not supported, and a message has a part {kind!r}")
    raise RequestError("messages", "only content parts with text or an image are supported")


def _call(call: Any) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name)} as function}:
            given = function.get("arguments")
            parsed = {"name": name, "arguments": _arguments(given)}
            return {
                "type": "function",
                **call,
                "function": parsed,
                ARGUMENTS_TEXT: given if isinstance(given, str) else None,
            }
    raise RequestError("messages", "each tool call needs a function with a name")


def _arguments(arguments: object) -> object:
    """A model may have written bad JSON. That stays text, so that the conversation can go on."""
    if not isinstance(arguments, str):
        return arguments or {}
    try:
        return from_json(arguments or "{}")
    except ValueError:
        return arguments
