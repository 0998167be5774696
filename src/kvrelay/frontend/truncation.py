"""Cuts a prompt down to `truncate_prompt_tokens`."""

from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Literal

from kvrelay.core.messages import Ready
from kvrelay.core.request import Image
from kvrelay.core.sampling import check_range
from kvrelay.errors import RequestError
from kvrelay.frontend.text.chat import Chat
from kvrelay.frontend.text.prompts import MAX_CHARS_PER_TOKEN, ChatPrompt, PromptEncoder

Side = Literal["left", "right"]
AS_MANY_AS_FIT = -1
_FIELD = "truncate_prompt_tokens"


@dataclass(frozen=True, slots=True)
class Truncation:
    max_tokens: int | None = None
    """None keeps the whole prompt."""
    side: Side | None = None
    """What is cut off. None cuts the left too, but spares the tokens that the tokenizer puts first, such as BOS."""

    def __post_init__(self) -> None:
        if self.side not in (None, "left", "right"):
            raise RequestError("truncation_side", "truncation_side must be left or right")


class Truncator:
    """Makes the prompts of one request, whose reply may have `reply_tokens`."""

    def __init__(self, prompts: PromptEncoder, info: Ready, truncation: Truncation, reply_tokens: int | None) -> None:
        self._prompts, self._side, self._limit = prompts, truncation.side, truncation.max_tokens
        self._max_chars = info.max_seq_len * MAX_CHARS_PER_TOKEN
        if self._limit == AS_MANY_AS_FIT:
            self._limit = max(1, min(info.max_seq_len, info.cache_tokens) - (reply_tokens or 1))
        elif self._limit is not None:
            check_range(_FIELD, self._limit, 1, info.max_seq_len)

    def text(self, text: str, *, add_special_tokens: bool = True) -> tuple[list[int], bool]:
        """The tokens, and whether they still stand for the whole text."""
        if self._limit is None:
            return self._prompts.encode(text, add_special_tokens=add_special_tokens), True
        read = text[: self._max_chars] if self._side == "right" else text[-self._max_chars :]
        tokens = self._prompts.encode(read, add_special_tokens=add_special_tokens, must_fit=False)
        kept = self.token_ids(tokens)
        if add_special_tokens and self._side is None:
            pairs = zip(self._prompts.encode(""), tokens[: self._limit - 1], strict=False)
            added = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
            kept[: len(added)] = added
        return kept, len(kept) == len(tokens) and len(read) == len(text)

    def token_ids(self, tokens: list[int]) -> list[int]:
        return tokens if self._limit is None else tokens[self._kept(len(tokens))]

    def chat(self, chat: Chat) -> ChatPrompt:
        prompt = self._prompts.encode_chat(chat, must_fit=self._limit is None)
        if self._limit is None or len(prompt.token_ids) <= self._limit:
            return prompt
        kept = self._kept(len(prompt.token_ids))
        # Without its end, the prompt no longer opens the assistant's turn, or a thought.
        form = prompt.form.under_own_grammar() if self._side == "right" else prompt.form
        return replace(prompt, token_ids=prompt.token_ids[kept], images=_images_in(kept, prompt.images), form=form)

    def _kept(self, length: int) -> slice:
        count = min(length, self._limit or length)
        return slice(0, count) if self._side == "right" else slice(length - count, length)


def _images_in(kept: slice, images: tuple[Image, ...]) -> tuple[Image, ...]:
    inside = [image for image in images if image.start < kept.stop and kept.start < image.end]
    if any(image.start < kept.start or kept.stop < image.end for image in inside):
        raise RequestError(_FIELD, f"{_FIELD} would cut through an image")
    return tuple(replace(image, start=image.start - kept.start, end=image.end - kept.start) for image in inside)
