"""Text to tokens and back, and the chat template."""

import inspect
import json
import logging
import re
from collections.abc import Callable, Collection
from functools import lru_cache
from pathlib import Path

from jinja2 import TemplateSyntaxError

from kvrelay.errors import ConfigError, RequestError
from kvrelay.frontend.formats.reply_format import Dialect
from kvrelay.frontend.text.chat import Chat
from kvrelay.frontend.text.plain_text import PlainText
from kvrelay.frontend.text.recognition import Overrides, recognise, turn_markers

log = logging.getLogger(__name__)

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
"""A model with none of these has no tokenizer."""
_UNREAD_FILES = ("tiktoken.model", "tekken.json")
"""Kimi's and Mistral's vocabularies, which only their makers' code reads."""

Decode = Callable[[list[int]], str]

_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")


class PretrainedTokenizer:
    """Safe to use from several threads."""

    def __init__(self, folder: Path, overrides: Overrides) -> None:
        import transformers  # here, so that the engine starts loading first
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        # AutoTokenizer imports torch, which costs seconds and 250 MiB. Only older formats need it, to convert them.
        is_complete = (folder / "tokenizer.json").is_file()
        loader = transformers.PreTrainedTokenizerFast if is_complete else transformers.AutoTokenizer
        self._pretrained = loader.from_pretrained(folder, trust_remote_code=False)
        self._reserved_names = {"messages", *inspect.signature(self._pretrained.apply_chat_template).parameters}
        self._backend = self._pretrained.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self._added: dict[str, int] = {token.content: index for index, token in added.items()}
        self._special: dict[int, str] = {index: token.content for index, token in added.items() if token.special}
        template = overrides.template or _processors_template(folder) or self._pretrained.chat_template
        self._pretrained.chat_template = template
        if overrides.template:
            self._check_syntax()
        source = " ".join(template.values()) if isinstance(template, dict) else template or ""
        self.dialect = recognise(source, self.render_chat, overrides)
        between_turns = turn_markers(self.render_chat, self.dialect)
        self.plain_text = PlainText(self._backend, self.dialect.markers_within_turn, between_turns)
        is_byte_level = "ByteLevel" in repr(self._backend.decoder)  # alone, or as one step of a sequence
        self._byte_of_letter = {letter: byte for byte, letter in bytes_to_unicode().items()} if is_byte_level else {}
        self.token_bytes = lru_cache(maxsize=1 << 18)(self._token_bytes)  # room for any vocabulary in use

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # The batch call releases the GIL; the single one does not.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def render_chat(self, chat: Chat) -> str:
        """The prompt, with its special tokens."""
        if not self._pretrained.chat_template:
            raise RequestError("messages", "this model has no chat template; send a prompt instead of messages")
        # Otherwise a request could bring a template of its own to run.
        if reserved := self._reserved_names.intersection(chat.variables):
            raise RequestError("chat_template_kwargs", f"chat_template_kwargs may not set {min(reserved)}")
        try:
            text = self._pretrained.apply_chat_template(
                list(chat.messages),
                tools=list(chat.tools) or None,
                documents=list(chat.documents) or None,
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                tokenize=False,
                **chat.variables,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise RequestError("messages", f"the chat template refused the messages: {str(error)[:400]}") from error
        return str(text)

    def decode(self, tokens: list[int]) -> str:
        """Leaves special tokens out."""
        return str(self._backend.decode(tokens, skip_special_tokens=True))

    def decoder(self, shown: Collection[str] | None) -> Decode:
        """A `decode` that leaves these special tokens in, or with None, all of them."""

        def decode(tokens: list[int]) -> str:
            if shown is not None:
                tokens = [token for token in tokens if token not in self._special or self._special[token] in shown]
            return str(self._backend.decode(tokens, skip_special_tokens=False))

        return decode if shown is None or shown else self.decode

    def added_token(self, text: str) -> int | None:
        """The id of a marker that the tokenizer keeps in one piece."""
        return self._added.get(text)

    def _check_syntax(self) -> None:
        try:
            self.render_chat(Chat([{"role": "user", "content": "Hello"}]))
        except RequestError as error:
            if isinstance(cause := error.__cause__, TemplateSyntaxError):
                raise ConfigError(f"the chat_template is not valid Jinja: line {cause.lineno}: {cause}") from None

    def _token_bytes(self, token: int) -> bytes:
        """One token's own bytes, which may be only part of a character, and so cannot be had from `decode`."""
        piece: str = self._backend.id_to_token(token) or ""  # a model's vocabulary may be padded
        if table := self._byte_of_letter:
            try:
                return bytes(map(table.__getitem__, piece))
            except KeyError:  # an added token may have letters that stand for no byte
                return piece.encode()
        if byte := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        if "▁" in piece:  # SentencePiece's space, which its decoder strips from the start of a text
            return piece.replace("▁", " ").encode()
        return str(self._backend.decode([token], skip_special_tokens=False)).encode()


def _processors_template(folder: Path) -> str | None:
    """A model that reads images may keep its template where only its processor would look."""
    path = folder / "chat_template.json"
    if not path.is_file() or (folder / "chat_template.jinja").is_file():
        return None
    return str(json.loads(path.read_bytes())["chat_template"])


class NoTokenizer:
    """For a model that comes without one: token ids go in and out, and the text is empty."""

    dialect = Dialect("")
    plain_text = None

    def __init__(self, unread_file: str | None = None) -> None:
        self.lack = "this model has no tokenizer"
        if unread_file:
            self.lack += f" (its {unread_file} needs code that is never run: add a tokenizer.json made from it)"

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        raise RequestError("prompt", f"{self.lack}; send the prompt as token ids")

    def render_chat(self, chat: Chat) -> str:
        raise RequestError("messages", f"{self.lack}; send a prompt of token ids instead of messages")

    def decode(self, tokens: list[int]) -> str:
        return ""

    def decoder(self, shown: Collection[str] | None) -> Decode:
        return self.decode

    def added_token(self, text: str) -> int | None:
        return None

    def token_bytes(self, token: int) -> bytes:
        return f"token_id:{token}".encode()


Tokenizer = PretrainedTokenizer | NoTokenizer


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in VOCABULARY_FILES)


def load_tokenizer(folder: Path, overrides: Overrides | None = None) -> Tokenizer:
    overrides = overrides or Overrides()
    if not has_tokenizer(folder):
        if overrides.template:
            raise ConfigError(f"a chat_template needs a tokenizer, and {folder} has none")
        unread_file = next((name for name in _UNREAD_FILES if (folder / name).is_file()), None)
        tokenizer = NoTokenizer(unread_file)
        if unread_file:
            log.warning("%s; until then it takes only token ids", tokenizer.lack)
        return tokenizer
    try:
        return PretrainedTokenizer(folder, overrides)
    except ConfigError:
        raise
    except Exception as error:  # the libraries raise anything, down to a bare Exception
        raise ConfigError(f"cannot load the tokenizer in {folder}: {error}") from error
