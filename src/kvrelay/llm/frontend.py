"""A running engine and its tokenizer: all that the server and the Python API need to serve a model."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from kvrelay.config.settings import Settings
from kvrelay.core.request import Image, Request
from kvrelay.core.retention import Retention
from kvrelay.core.sampling import SamplingParams
from kvrelay.errors import RequestError
from kvrelay.llm.client import Deliver, EngineClient
from kvrelay.llm.generation import Generation
from kvrelay.llm.signals import signals_deferred
from kvrelay.llm.tokenizer import ChatMessage, NoTokenizer, load_tokenizer
from kvrelay.model.files import resolve_model

MAX_LABEL_CHARS = 1024
MAX_CHARS_PER_TOKEN = 32
"""Text this much longer than the context is refused unread, since tokenising it would take seconds and gigabytes."""


@dataclass(frozen=True, slots=True)
class CacheOptions:
    """Whom a request shares KV with, and how long its blocks are kept."""

    cache_salt: str | None = None
    conversation_id: str | None = None
    retention: Retention | None = None

    def __post_init__(self) -> None:
        for field, label in (("cache_salt", self.cache_salt), ("conversation_id", self.conversation_id)):
            if label is None:
                continue
            if not isinstance(label, str) or not 0 < len(label) <= MAX_LABEL_CHARS:
                raise RequestError(field, f"{field} must be a string of 1 to {MAX_LABEL_CHARS} characters")
            _require_unicode(field, label)


@dataclass(frozen=True, slots=True, kw_only=True)
class Extras:
    """What few requests need. The fields mean what they do in `Request`."""

    adapter: str | None = None
    images: tuple[Image, ...] = ()
    hands_off: bool = False
    ticket: str | None = None


NO_EXTRAS = Extras()


class Frontend:
    """Starts the engine's process and waits until it is ready. Safe to use from any thread."""

    def __init__(self, settings: Settings, log_level: str = "INFO") -> None:
        folder = resolve_model(settings.model, weights=settings.load_format != "dummy")
        self._request_ids = itertools.count()
        with ExitStack() as on_failure:
            with signals_deferred():
                self.engine = EngineClient(settings.model_copy(update={"model": str(folder)}), log_level)
                on_failure.callback(self.close)
            self.tokenizer = load_tokenizer(folder)  # while the engine loads the model
            self.info = self.engine.wait_ready()
            on_failure.pop_all()

    def encode(self, text: str) -> list[int]:
        self._check_text("prompt", text)
        return self.tokenizer.encode(text, add_special_tokens=True)

    def encode_chat(self, messages: Sequence[ChatMessage], template_variables: Mapping[str, Any]) -> list[int]:
        text = self.tokenizer.render_chat([_with_plain_content(message) for message in messages], template_variables)
        self._check_text("messages", text)
        return self.tokenizer.encode(text, add_special_tokens=False)

    def start(
        self,
        prompt: list[int],
        params: SamplingParams,
        cache: CacheOptions,
        deliver: Deliver,
        extras: Extras = NO_EXTRAS,
    ) -> Generation:
        """Submit a request. The caller passes what `deliver` gets on to the generation, on a thread of its choice."""
        if params.stop and isinstance(self.tokenizer, NoTokenizer):
            raise RequestError("stop", "this model has no tokenizer to find stop strings with; use stop_token_ids")
        if extras.adapter is not None and extras.adapter not in self.info.adapters:
            raise RequestError("adapter", f"there is no adapter {extras.adapter!r}, only {list(self.info.adapters)}")
        request = Request(
            next(self._request_ids),
            prompt,
            params,
            cache.cache_salt,
            cache.conversation_id,
            cache.retention,
            adapter=extras.adapter,
            images=extras.images,
            hands_off=extras.hands_off,
            ticket=extras.ticket,
        )
        try:
            self.engine.submit(request, deliver)
        except OverflowError:  # the engine checks every id that fits in a message
            raise RequestError("prompt", f"token ids must be from 0 to {self.info.vocab_size - 1}") from None
        return Generation(request, self.engine, self.tokenizer)

    def close(self) -> None:
        self.engine.close()

    def _check_text(self, field: str, text: str) -> None:
        context = self.info.max_seq_len
        if len(text) > context * MAX_CHARS_PER_TOKEN:
            raise RequestError(field, f"{len(text)} characters are too many for a context of {context} tokens")
        _require_unicode(field, text)


def _with_plain_content(message: ChatMessage) -> ChatMessage:
    """Templates expect a string, where OpenAI's format also allows a list of parts."""
    match message:
        case {"role": str(), "content": str()}:
            return message
        case {"role": str(), "content": [*parts]}:
            return {**message, "content": "\n".join(map(_text_of_part, parts))}
    raise RequestError("messages", "each message needs a role, and content that is a string or a list of parts")


def _text_of_part(part: object) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise RequestError("messages", 'only content parts of the form {"type": "text", "text": "..."} are supported')


def _require_unicode(field: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError(field, f"{field} holds a lone surrogate, which is not a character") from None
