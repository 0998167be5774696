"""Puts images into a prompt. Nothing is resized here: an image's tokens follow from its size alone."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar

from tokenizers import Tokenizer

from kvrelay.checkpoint.image_processor import Processor
from kvrelay.core.hashing import digest
from kvrelay.core.request import Image
from kvrelay.errors import ConfigError, ContextLengthError, RequestError
from kvrelay.frontend.images.fetch import Fetcher
from kvrelay.frontend.images.sources import MAX_IMAGES, PictureReader, Undecoded

Size = tuple[int, int]
"""(width, height)"""


class Prompter:
    """An `ImagePrompter`, but for what `families.py` adds."""

    placeholder: ClassVar[str]
    needs_parts = False

    def __init__(self, folder: Path, processor: Processor, image_token: int | None, hosts: Sequence[str]) -> None:
        self._settings_digest = processor.digest()
        self._tokenizer = _load_tokenizer(folder)
        self._fetcher = Fetcher(hosts)
        own = self._tokenizer.token_to_id(self.placeholder)
        if own is None or image_token not in (None, own):
            raise ConfigError(
                f"image_token_id is {image_token}, but the tokenizer's {self.placeholder} is another token"
            )
        self._image_token: int = own

    def frame(self, text: str) -> str:
        return text

    def _tokens_of(self, size: Size) -> list[int]:
        raise NotImplementedError

    def _fewest_tokens(self) -> int:
        """Of any image."""
        return 1

    def _described(self, image: Image, size: Size) -> Image:
        """With what the model does at its tokens."""
        return image

    def expand(
        self, token_ids: list[int], sources: Sequence[object], context: float = math.inf
    ) -> tuple[list[int], tuple[Image, ...]]:
        places = self._find_places(token_ids, len(sources))
        opened = self._open(sources, len(token_ids) - len(places), context)
        prompt: list[int] = []
        images, copied = [], 0
        for number, (place, undecoded) in enumerate(zip(places, opened, strict=True), 1):
            with _naming_image(number):
                picture = undecoded.decode()
            prompt += token_ids[copied:place]
            start, copied = len(prompt), place + 1
            prompt += self._tokens_of(picture.size)
            named = picture.digest and digest(pixels=picture.digest, processor=self._settings_digest)
            images.append(self._described(Image(start, len(prompt), named, picture.data), picture.size))
        return prompt + token_ids[copied:], tuple(images)

    def _find_places(self, token_ids: list[int], count: int) -> list[int]:
        if count > MAX_IMAGES:
            raise RequestError("messages", f"{count} images are too many; a request may have {MAX_IMAGES}")
        places = [place for place, token in enumerate(token_ids) if token == self._image_token]
        if len(places) > count:
            raise RequestError(
                "messages", f"a template's variables may not hold {self.placeholder}, which places an image"
            )
        if len(places) < count:
            raise RequestError("messages", f"the chat template placed only {len(places)} of the {count} images")
        return places

    def _open(self, sources: Sequence[object], text_tokens: int, context: float) -> list[Undecoded]:
        """Decodes nothing, and fetches no more once the prompt is sure to be too long."""
        reader, opened = PictureReader(self._fetcher), []
        fewest = [self._fewest_tokens()] * len(sources)
        for index, source in enumerate(sources):
            _check_length(text_tokens + sum(fewest), context)
            with _naming_image(index + 1):
                opened.append(image := reader.open(source))
                fewest[index] = min(len(self._tokens_of(size)) for size in _either_way(image.size))
        _check_length(text_tokens + sum(fewest), context)
        return opened


def _either_way(size: Size) -> list[Size]:
    """A PNG may say which way is up only after its pixels."""
    return [size, (size[1], size[0])]


def _check_length(fewest: int, context: float) -> None:
    if fewest > context:
        raise ContextLengthError.of("messages", int(context), f"{fewest} or more tokens of text and images")


@contextmanager
def _naming_image(number: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(error.field, f"image {number}: {error}") from None


def _load_tokenizer(folder: Path) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # the library raises a bare Exception
        raise ConfigError(f"a model that takes images needs the tokenizer.json in {folder}: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
