"""Puts images into a prompt. Nothing is resized here: an image's tokens follow from its size alone."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from tokenizers import Tokenizer

from kvrelay.checkpoint.image_processor import Tiling
from kvrelay.core.hashing import digest
from kvrelay.core.request import Image
from kvrelay.errors import ConfigError, ContextLengthError, RequestError
from kvrelay.frontend.images.fetch import Fetcher
from kvrelay.frontend.images.sources import MAX_IMAGES, PictureReader, Undecoded

_PLACEHOLDER, _BORDER, _OVERVIEW = "<image>", "<fake_token_around_image>", "<global-img>"


class Idefics3Prompter:
    def __init__(self, folder: Path, image_token: int | None, allowed_hosts: Sequence[str]) -> None:
        self._tiling = Tiling.read(folder)
        self._settings_digest = self._tiling.digest()
        self._tokenizer = _load_tokenizer(folder)
        self._fetcher = Fetcher(allowed_hosts)
        self._tokens_of = cache(self._spell_out)
        self._image_token = self._tokenizer.token_to_id(_PLACEHOLDER)
        if self._image_token is None or image_token not in (None, self._image_token):
            raise ConfigError(f"image_token_id is {image_token}, but the tokenizer's {_PLACEHOLDER} is another token")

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
            prompt += self._tokens_of(self._tiling.grid(picture.size))
            named = picture.digest and digest(pixels=picture.digest, processor=self._settings_digest)
            images.append(Image(start, len(prompt), named, picture.data))
        return prompt + token_ids[copied:], tuple(images)

    def _find_places(self, token_ids: list[int], count: int) -> list[int]:
        if count > MAX_IMAGES:
            raise RequestError("messages", f"{count} images are too many; a request may have {MAX_IMAGES}")
        places = [place for place, token in enumerate(token_ids) if token == self._image_token]
        if len(places) > count:
            raise RequestError("messages", f"a template's variables may not hold {_PLACEHOLDER}, which places an image")
        if len(places) < count:
            raise RequestError("messages", f"the chat template placed only {len(places)} of the {count} images")
        return places

    def _open(self, sources: Sequence[object], text_tokens: int, context: float) -> list[Undecoded]:
        """Decodes nothing, and fetches no more once the prompt is sure to be too long."""
        reader, opened = PictureReader(self._fetcher), []
        fewest = [len(self._tokens_of((0, 0)))] * len(sources)
        for index, source in enumerate(sources):
            _check_length(text_tokens + sum(fewest), context)
            with _naming_image(index + 1):
                opened.append(image := reader.open(source))
            fewest[index] = min(len(self._tokens_of(self._tiling.grid(size))) for size in _either_way(image.size))
        _check_length(text_tokens + sum(fewest), context)
        return opened

    def _spell_out(self, grid: tuple[int, int]) -> list[int]:
        """A special token begins and ends the text, so it is tokenised alone as it would be in the prompt."""
        columns, rows = grid
        tile = _PLACEHOLDER * self._tiling.tokens_per_tile
        lines = [
            "".join(f"{_BORDER}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
            for row in range(rows)
        ]
        overview = f"{_BORDER}{_OVERVIEW}{tile}{_BORDER}"
        text = "\n".join([*lines, "", overview]) if lines else overview
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)


def _either_way(size: tuple[int, int]) -> list[tuple[int, int]]:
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
