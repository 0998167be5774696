"""Puts `bad_words` and `thinking_token_budget` into tokens, which are all that the engine reads."""

from functools import lru_cache

from kvrelay.core.request import ThoughtBudget
from kvrelay.errors import RequestError
from kvrelay.frontend.formats.reply_format import ReplyFormat
from kvrelay.frontend.text.prompts import PromptEncoder, utf8
from kvrelay.frontend.text.tokenizer import NoTokenizer, Tokenizer


class TokenRuleEncoder:
    def __init__(self, tokenizer: Tokenizer, prompts: PromptEncoder) -> None:
        self._tokenizer, self._prompts = tokenizer, prompts
        self.bad_sequences = lru_cache(maxsize=8)(self._bad_sequences)  # each choice of a request asks again

    def thought_budget(self, limit: int | None, prompt: list[int], form: ReplyFormat | None) -> ThoughtBudget | None:
        """`form` is a chat's. It knows whether a thought is open, whatever markers the messages quote."""
        if limit is None or (form and form.thinking == "no"):
            return None
        if (markers := self._prompts.thought_tokens()) is None:
            message = "thinking_token_budget needs a model whose chat template ends a thought with a token of its own"
            raise RequestError("thinking_token_budget", message)
        opening, closing = tuple(markers[0]), markers[1][0]
        if form and form.thinking == "may_begin":
            return ThoughtBudget(limit, opening, closing)
        begun_at = _open_thought(prompt, opening, closing)
        return ThoughtBudget(limit, opening, closing, begun_at or (len(prompt) if form else None))

    def _bad_sequences(self, words: tuple[str, ...]) -> tuple[tuple[int, ...], ...]:
        if words and isinstance(self._tokenizer, NoTokenizer):
            raise RequestError("bad_words", "this model has no tokenizer to read bad_words with; use logit_bias")
        utf8("bad_words", "".join(words))
        # A word has other tokens in the middle of a text than at its start.
        spellings = (space + word.lstrip() for word in words for space in ("", " "))
        sequences = [tuple(self._tokenizer.encode(text, add_special_tokens=False)) for text in spellings]
        if not all(sequences):
            raise RequestError("bad_words", "one of bad_words has no tokens in this model's vocabulary")
        return tuple(dict.fromkeys(sequences))


def _open_thought(prompt: list[int], opening: tuple[int, ...], closing: int) -> int | None:
    """The position behind the prompt's last `opening`, unless it was closed."""
    for end in range(len(prompt), 0, -1):
        if prompt[end - 1] == closing:
            break
        if prompt[end - 1] == opening[-1] and tuple(prompt[max(0, end - len(opening)) : end]) == opening:
            return end
    return None
