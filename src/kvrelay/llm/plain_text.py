"""Keeps a user's spelling of a special token from becoming that token.

A template mixes its own special tokens with the users' text, and the result is tokenised as a whole. So a mark is first
put inside each spelling that a user wrote. The tokenizer then finds no special token there, and drops the mark before
it looks for ordinary ones.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby

from tokenizers import AddedToken, Tokenizer, normalizers

MARK = "\ufdd0\ufdef"
"""Unicode sets these aside for a program's own use."""


class PlainText:
    """Safe to use from several threads."""

    def __init__(self, backend: Tokenizer) -> None:
        added = [token for _, token in sorted(backend.get_added_tokens_decoder().items())]
        spellings = sorted(token.content for token in added if token.special and len(token.content) > 1)
        self._first_character = re.compile(f"(?={_any_of(spellings) if spellings else '(?!)'}).", re.DOTALL)
        self._tokenizer = _dropping_marks(backend, added)

    def mark(self, texts: Sequence[str]) -> list[str]:
        """Takes a message's texts together, since a template may join them into a spelling that none has alone."""
        marked = [self._first_character.sub(rf"\g<0>{MARK}", text) for text in texts]
        if len(marked) > 1 and self._first_character.search("".join(marked)):
            return [*(text + MARK for text in marked[:-1]), marked[-1]]
        return marked

    def encode(self, marked: str) -> list[int]:
        [encoding] = self._tokenizer.encode_batch_fast([marked], add_special_tokens=False)
        return list(encoding.ids)


def _any_of(sorted_words: Sequence[str]) -> str:
    """A pattern that branches as a tree. A flat one would try thousands of words at every `<`."""
    if not sorted_words[0]:
        return ""
    groups = groupby(sorted_words, key=lambda word: word[0])
    branches = [re.escape(first) + _any_of([word[1:] for word in words]) for first, words in groups]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"


def _dropping_marks(backend: Tokenizer, added: Iterable[AddedToken]) -> Tokenizer:
    """It shares the vocabulary with `backend`, and so costs little."""
    tokenizer = Tokenizer(backend.model)
    drop = normalizers.Replace(MARK, "")
    tokenizer.normalizer = drop if backend.normalizer is None else normalizers.Sequence([drop, backend.normalizer])
    tokenizer.pre_tokenizer = backend.pre_tokenizer
    tokenizer.add_tokens(list(map(_found_before_marks_go, added)))
    return tokenizer


def _found_before_marks_go(token: AddedToken) -> AddedToken:
    edges = {"single_word": token.single_word, "lstrip": token.lstrip, "rstrip": token.rstrip}
    return AddedToken(token.content, normalized=token.normalized and not token.special, special=token.special, **edges)
