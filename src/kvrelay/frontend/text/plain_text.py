"""Keeps a user's spelling of a special token from becoming that token.

A template mixes its own special tokens with the users' text, and the result is tokenised as a whole. So a mark is first
put inside each spelling that a user wrote. The tokenizer then finds no special token there, and drops the mark before
it looks for ordinary ones.

transformers' `sanitize_control_tokens` has the same aim, but the oldest release that we support lacks it.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

MARK = "\ufdd0\ufdef"
"""Unicode sets these aside for a program's own use."""
_ESCAPED_MARK = ascii(MARK).strip("'")
"""As a template shows it that prints a dict, or JSON in ASCII."""


class Spellings:
    """Each method gives a copy, in which these spellings are marked."""

    def __init__(self, spellings: Iterable[str]) -> None:
        words = sorted(word for word in spellings if len(word) > 1)
        self._first_character = re.compile(f"(?={_any_of(words) if words else '(?!)'}).", re.DOTALL)

    def texts(self, texts: Sequence[str]) -> list[str]:
        """Takes a message's texts together, since a template may join them into a spelling that none has alone."""
        marked = list(map(self.value, texts))
        if len(marked) > 1 and self._first_character.search("".join(marked)):
            return [*(text and text + MARK for text in marked[:-1]), marked[-1]]
        return marked

    def value(self, value: Any) -> Any:
        """Any JSON value, its keys included."""
        match value:
            case str():
                return self._first_character.sub(lambda first: first[0] + MARK, value)
            case list() | tuple():
                return list(map(self.value, value))
            case Mapping():
                return {self._key(key): self.value(each) for key, each in value.items()}
        return value

    def message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        marked: dict[str, Any] = self.value(message)
        if not isinstance(content := message["content"], str):
            texts = iter(self.texts([part["text"] for part in content if "text" in part]))
            marked["content"] = [{**part, "text": next(texts)} if "text" in part else part for part in content]
        return marked

    def _key(self, key: Any) -> Any:
        """Qwen3-Coder's template makes a tag of a schema's key. A plain name is left, as templates look those up."""
        marked = self.value(key)
        if isinstance(key, str) and not key.isidentifier() and self._first_character.search(f"<{marked}>"):
            return MARK + marked + MARK
        return marked


class PlainText:
    """Safe to use from several threads."""

    def __init__(
        self, backend: Tokenizer, reply_markers: Iterable[str] = (), turn_markers: Collection[str] = ()
    ) -> None:
        """`turn_markers` count as special even where the tokenizer does not say so, as DeepSeek's does not."""
        added = [token for _, token in sorted(backend.get_added_tokens_decoder().items())]
        spellings = {token.content for token in added if token.special or token.content in turn_markers}
        self.mark = Spellings(spellings)
        # A reply that is sent back must give the tokens that were generated, or the next turn would miss its KV.
        self._mark_reply = Spellings(spellings.difference(reply_markers))
        self._tokenizer = _dropping_marks(backend, [_found_before_marks_go(each, spellings) for each in added])

    def mark_messages(self, messages: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
        return [(self._mark_reply if each["role"] == "assistant" else self.mark).message(each) for each in messages]

    def encode(self, marked: str) -> list[int]:
        [encoding] = self._tokenizer.encode_batch_fast([marked.replace(_ESCAPED_MARK, MARK)], add_special_tokens=False)
        return list(encoding.ids)


def _any_of(sorted_words: Sequence[str]) -> str:
    """A pattern that branches as a tree. A flat one would try thousands of words at every `<`."""
    if not sorted_words[0]:
        return ""
    groups = groupby(sorted_words, key=lambda word: word[0])
    branches = [re.escape(first) + _any_of([word[1:] for word in words]) for first, words in groups]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"


def _dropping_marks(backend: Tokenizer, added: list[AddedToken]) -> Tokenizer:
    """It shares the vocabulary with `backend`, and so costs little."""
    tokenizer = Tokenizer(backend.model)
    drop = normalizers.Replace(MARK, "")
    tokenizer.normalizer = drop if backend.normalizer is None else normalizers.Sequence([drop, backend.normalizer])
    tokenizer.pre_tokenizer = backend.pre_tokenizer
    tokenizer.add_tokens(added)
    return tokenizer


def _found_before_marks_go(token: AddedToken, spellings: Collection[str]) -> AddedToken:
    edges = {"single_word": token.single_word, "lstrip": token.lstrip, "rstrip": token.rstrip}
    normalized = token.normalized and token.content not in spellings
    return AddedToken(token.content, normalized=normalized, special=token.special, **edges)
