"""Turns text and conversations into prompts, and refuses early what is far too long."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvrelay.core.messages import Ready
from kvrelay.core.request import Image, check_ids
from kvrelay.errors import ContextLengthError, RequestError
from kvrelay.frontend.formats.reply_format import Opening, ReplyFormat
from kvrelay.frontend.formats.spelling import MARKER
from kvrelay.frontend.images.prompter import ImagePrompter
from kvrelay.frontend.text.chat import Chat, for_template, image_sources, text_of
from kvrelay.frontend.text.chat_fitting import fit_to_template, spaces_replies
from kvrelay.frontend.text.replay import render_as_written
from kvrelay.frontend.text.tokenizer import Tokenizer

MAX_CHARS_PER_TOKEN = 32
"""Text this much longer than the context is refused unread, since tokenising it would take seconds and gigabytes."""
USUAL_BYTES_PER_TOKEN = 6
"""Text this much longer than the context seldom fits, so its tokens are first counted a slice at a time."""
SLICE_CHARS = 16 * 1024


@dataclass(frozen=True, slots=True)
class ChatPrompt:
    token_ids: list[int]
    images: tuple[Image, ...]
    form: ReplyFormat
    """Of the reply that follows it."""


class PromptEncoder:
    """Its calls block, and are safe from any thread. With `must_fit` off, a prompt may exceed the context."""

    def __init__(self, tokenizer: Tokenizer, images: ImagePrompter | None, info: Ready) -> None:
        self._tokenizer = tokenizer
        self._images = images
        self._context = info.max_seq_len
        self._vocab_size = info.vocab_size
        self._needs_parts = images is not None and images.needs_parts
        is_spaced = spaces_replies(self._render, needs_parts=self._needs_parts)
        self._opening: Opening = "after_space" if is_spaced else "new"

    @property
    def reads_images(self) -> bool:
        return self._images is not None

    def encode(self, text: str, *, add_special_tokens: bool = True, must_fit: bool = True) -> list[int]:
        self._check_text("prompt", text, must_fit)
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def encode_chat(self, chat: Chat, *, must_fit: bool = True) -> ChatPrompt:
        if not chat.messages:
            raise RequestError("messages", "there must be at least one message")
        dialect = self._tokenizer.dialect
        messages = [
            for_template(each, reads_images=self.reads_images, needs_parts=self._needs_parts) for each in chat.messages
        ]
        chat = fit_to_template(replace(chat, messages=messages, tools=list(chat.tools)), dialect, self._render)
        text = self._render(chat)
        self._check_text("messages", text, must_fit)
        tokens = self._encode_if_users_spell_tokens(chat) or self._tokenizer.encode(text, add_special_tokens=False)
        sources, context = image_sources(chat.messages), self._context if must_fit else math.inf
        tokens, images = self._images.expand(tokens, sources, context) if self._images else (tokens, ())
        thinking = dialect.thinking_after(text, text_of(messages[-1]) if chat.continue_final_message else "")
        begins_reply = chat.add_generation_prompt and not chat.continue_final_message
        form = ReplyFormat(dialect=dialect, thinking=thinking, opening=self._opening if begins_reply else "continues")
        return ChatPrompt(tokens, images, form)

    def thought_tokens(self) -> tuple[list[int], list[int]] | None:
        """Those that open a thought and those that close it. None unless a token of its own begins the closing."""
        if (thought := self._tokenizer.dialect.thought) is None:
            return None
        if self._tokenizer.added_token(MARKER.findall(thought.closing)[0]) is None:
            return None
        opening, closing = (self.encode(text, add_special_tokens=False) for text in (thought.opening, thought.closing))
        return opening, closing

    def check_length(self, prompt: Sequence[int]) -> None:
        """Spares the engine a prompt that would hold up a step just to be read."""
        if len(prompt) > self._context:
            raise self._too_long("prompt", f"{len(prompt)} prompt tokens")

    def check_room(self, prompt: Sequence[int], max_tokens: int) -> None:
        if len(prompt) + max_tokens > self._context:
            field = "max_tokens" if len(prompt) < self._context else "prompt"
            raise self._too_long(field, f"{len(prompt)} prompt tokens and {max_tokens} to generate")

    def check_ids(self, field: str, tokens: Sequence[int]) -> None:
        check_ids(field, tokens, self._vocab_size)

    def _render(self, chat: Chat) -> str:
        text = render_as_written(chat, self._tokenizer.dialect, self._tokenizer.render_chat)
        return self._images.frame(text) if self._images else text

    def _encode_if_users_spell_tokens(self, chat: Chat) -> list[int] | None:
        """Their spellings of special tokens stay text, or a user or a tool could write a turn for the system."""
        if (plain_text := self._tokenizer.plain_text) is None:
            return None
        tools, documents = plain_text.mark.value([chat.tools, chat.documents])
        marked = replace(chat, messages=plain_text.mark_messages(chat.messages), tools=tools, documents=documents)
        is_same = (marked.messages, tools, documents) == (chat.messages, list(chat.tools), list(chat.documents))
        return None if is_same else plain_text.encode(self._render(marked))

    def _check_text(self, field: str, text: str, must_fit: bool) -> None:
        if len(text) > self._context * MAX_CHARS_PER_TOKEN:
            raise self._too_long(field, f"{len(text)} characters")
        size = len(utf8(field, text))
        if must_fit and size > self._context * USUAL_BYTES_PER_TOKEN and self._surely_overflows(text):
            raise self._too_long(field, f"the tokens of {len(text)} characters")

    def _surely_overflows(self, text: str) -> bool:
        room = 1.1 * self._context  # a cut may split a token into several
        for start in range(0, len(text), SLICE_CHARS):
            room -= len(self._tokenizer.encode(text[start : start + SLICE_CHARS], add_special_tokens=False))
            if room < 0:
                return True
        return False

    def _too_long(self, field: str, what: str) -> RequestError:
        return ContextLengthError.of(field, self._context, what)


def utf8(field: str, text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise RequestError(field, f"{field} holds a lone surrogate, which is not a character") from None
