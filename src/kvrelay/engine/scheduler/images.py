"""Has images encoded beside the steps, and holds a request back at an image until that is done."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple, Protocol

from kvrelay.core.request import Image
from kvrelay.engine.scheduler.sequence import Sequence

MAX_IMAGES = 8
"""Being encoded, or encoded and not yet used up."""

ImageKey = tuple[int, int]
"""(request, the image's start)"""


class ImageEncoder(Protocol):
    """No call blocks."""

    def begin(self, key: ImageKey, data: bytes, first: int) -> None:
        """Encode the image's placeholders from the `first` on, and keep their embeddings until `drop`."""

    def is_done(self, key: ImageKey) -> bool:
        """Also if it failed, which the step that uses it then reports."""

    def drop(self, key: ImageKey) -> None: ...

    def seconds_for(self, placeholders: int) -> float:
        """0 until an image has been timed."""


class _Need(NamedTuple):
    seq: Sequence
    image: Image
    start: int
    """The first of the image's tokens that the model has to compute."""

    @property
    def key(self) -> ImageKey:
        return self.seq.id, self.image.start


class Images:
    def __init__(self, encoder: ImageEncoder) -> None:
        self._encoder = encoder
        self._starts: dict[ImageKey, int] = {}
        """Of each image that the encoder has, the position from which it encodes."""

    @property
    def is_encoding(self) -> bool:
        return not all(map(self._encoder.is_done, self._starts))

    def seconds_for(self, seq: Sequence, start: int, end: int) -> float:
        """To encode what lies between these positions."""
        return self._encoder.seconds_for(_placeholders(seq, start, end)) if seq.content.request.images else 0

    def clip(self, seq: Sequence, num_tokens: int) -> int:
        """How many of its next `num_tokens` have their embeddings."""
        for need in _needs(seq, seq.num_scheduled, seq.num_scheduled + num_tokens):
            if not (self._is_begun(need) and self._encoder.is_done(need.key)):
                return need.start - seq.num_scheduled
        return num_tokens

    def encode_next(self, running: Iterable[Sequence]) -> None:
        """Once a step is launched. Requests are served in order, so none waits for one that waits for its pages."""
        with_images = [seq for seq in running if seq.content.request.images]
        if not (with_images or self._starts):
            return
        needs = (need for seq in with_images for need in _needs_ahead(seq))
        wanted = {need.key: need for need in islice(needs, MAX_IMAGES)}
        for key in [key for key in self._starts if key not in wanted or not self._is_begun(wanted[key])]:
            del self._starts[key]
            self._encoder.drop(key)
        for key, (seq, image, start) in wanted.items():
            if key not in self._starts:
                self._starts[key] = start
                self._encoder.begin(key, image.data, _placeholders(seq, image.start, start))

    def _is_begun(self, need: _Need) -> bool:
        return need.key in self._starts and self._starts[need.key] <= need.start


def _needs_ahead(seq: Sequence) -> Iterator[_Need]:
    """What a load is to bring is not encoded, unless the model takes it over."""
    return _needs(seq, seq.num_scheduled, seq.load_start if seq.is_loading else seq.content.prompt_length)


def _needs(seq: Sequence, start: int, end: int) -> Iterator[_Need]:
    for image in seq.content.request.images:
        if _placeholders(seq, first := max(start, image.start), min(end, image.end)):
            yield _Need(seq, image, first)


def _placeholders(seq: Sequence, start: int, end: int) -> int:
    return seq.content.tokens[start:end].count(seq.content.traits.image_token)
