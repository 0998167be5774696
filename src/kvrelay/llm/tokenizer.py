"""Text to tokens and back, and the chat template."""

import inspect
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from kvrelay.errors import ConfigError, RequestError

BROKEN_CHARACTER = "\ufffd"
"""What bytes decode to when they are not, or not yet, a whole character."""

ChatMessage = Mapping[str, Any]

_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level vocabularies spell a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))
}


class Tokenizer(Protocol):
    """Safe to use from several threads."""

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]: ...

    def render_chat(self, messages: Sequence[ChatMessage], variables: Mapping[str, Any]) -> str:
        """The prompt that asks for the assistant's next turn. It has its special tokens already."""

    def decode(self, tokens: list[int]) -> str:
        """Leaves special tokens out."""

    def token_bytes(self, token: int) -> bytes:
        """One token's own bytes, which may be only part of a character."""


def load_tokenizer(folder: Path) -> Tokenizer:
    if not any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        return NoTokenizer()
    try:
        return PretrainedTokenizer(folder)
    except Exception as error:  # the libraries raise anything, down to a bare Exception
        raise ConfigError(f"cannot load the tokenizer in {folder}: {error}") from error


class PretrainedTokenizer:
    def __init__(self, folder: Path) -> None:
        import transformers  # here, so that the engine starts loading first

        # AutoTokenizer imports torch, which costs seconds and 250 MiB. Only older formats need it, to convert them.
        is_complete = (folder / "tokenizer.json").is_file()
        loader = transformers.PreTrainedTokenizerFast if is_complete else transformers.AutoTokenizer
        self._pretrained = loader.from_pretrained(folder, trust_remote_code=False)
        self._reserved_names = {"messages", *inspect.signature(self._pretrained.apply_chat_template).parameters}
        self._backend = self._pretrained.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # The batch call releases the GIL; the single one does not.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def render_chat(self, messages: Sequence[ChatMessage], variables: Mapping[str, Any]) -> str:
        if not self._pretrained.chat_template:
            raise RequestError("messages", "this model has no chat template; send a prompt instead of messages")
        # Otherwise a request could bring a template of its own to run.
        if reserved := self._reserved_names.intersection(variables):
            raise RequestError("chat_template_kwargs", f"chat_template_kwargs may not set {min(reserved)}")
        try:
            text = self._pretrained.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=True, **variables
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise RequestError("messages", f"the chat template refused the messages: {error}") from None
        return str(text)

    def decode(self, tokens: list[int]) -> str:
        return str(self._backend.decode(tokens, skip_special_tokens=True))

    def token_bytes(self, token: int) -> bytes:
        piece: str = self._backend.id_to_token(token) or ""  # a model's vocabulary may be padded
        if byte := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        if "▁" in piece:  # SentencePiece's space, which its decoder strips from the start of a text
            return piece.replace("▁", " ").encode()
        text: str = self._backend.decode([token], skip_special_tokens=False)
        if BROKEN_CHARACTER in text and all(letter in _BYTE_OF_LETTER for letter in piece):
            return bytes(_BYTE_OF_LETTER[letter] for letter in piece)
        return text.encode()


class NoTokenizer:
    """For a model that comes without one: token ids go in and out, and the text is empty."""

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        raise RequestError("prompt", "this model has no tokenizer; send the prompt as token ids")

    def render_chat(self, messages: Sequence[ChatMessage], variables: Mapping[str, Any]) -> str:
        raise RequestError("messages", "this model has no tokenizer; send a prompt of token ids instead of messages")

    def decode(self, tokens: list[int]) -> str:
        return ""

    def token_bytes(self, token: int) -> bytes:
        return f"token_id:{token}".encode()
