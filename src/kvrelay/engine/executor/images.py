"""Encodes images on a thread of their own, and puts their embeddings in the place of their placeholders."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from kvrelay.core.rate import Rate
from kvrelay.core.request import Image
from kvrelay.core.step import Chunk
from kvrelay.errors import RequestError
from kvrelay.kernels.paged import upload
from kvrelay.model.paged_model import Inserts
from kvrelay.model.vision import Vision


class ImageRows:
    """The scheduler's `ImageEncoder`, which decides what is encoded and for how long it is kept."""

    def __init__(self, vision: Vision | None) -> None:
        self._vision = vision
        self._thread = ThreadPoolExecutor(1, "kvrelay-vision")
        self._encodings: dict[tuple[int, int], tuple[int, Future[Tensor]]] = {}
        """By request and the image's start: the first placeholder that is encoded, and the embeddings from there on."""
        self._num_encoded = self._num_reported = 0
        self._rate = Rate()

    def begin(self, key: tuple[int, int], data: bytes, first: int) -> None:
        self._encodings[key] = first, self._thread.submit(self._encode, data, first)

    def is_done(self, key: tuple[int, int]) -> bool:
        return self._encodings[key][1].done()

    def drop(self, key: tuple[int, int]) -> None:
        self._encodings.pop(key)[1].cancel()

    def seconds_for(self, placeholders: int) -> float:
        return placeholders * self._rate.seconds / max(1, self._rate.units)

    def inserts(
        self, chunks: Sequence[Chunk], first_rows: Sequence[int], failures: dict[int, str]
    ) -> tuple[Inserts | None, int]:
        """Also gives how many images were encoded since the last call. One that cannot be is added to `failures`."""
        rows, embeddings = [], []
        for chunk, first in zip(chunks, first_rows, strict=False) if self._vision else ():
            for image in chunk.images:
                if not len(places := self._places(chunk, image)):  # only the markers around it are in the chunk
                    continue
                try:
                    values = self._embeddings(chunk, image, len(places))
                except RequestError as error:
                    failures[chunk.request_id] = str(error)
                    break
                rows.append(first + places)
                embeddings.append(values)
        count = self._num_encoded - self._num_reported
        self._num_reported += count
        if not rows:
            return None, count
        values = torch.cat(embeddings)
        moves = upload(_moves(chunks, first_rows), values.device) if self._vision and self._vision.has_grids else None
        return Inserts(upload(torch.cat(rows), values.device), values, moves), count

    def _encode(self, data: bytes, first: int) -> Tensor:
        assert self._vision is not None
        began = time.monotonic()
        embeddings = self._vision.encode(data, first)
        self._rate.record(len(embeddings), time.monotonic() - began)
        self._num_encoded += 1
        return embeddings

    def _places(self, chunk: Chunk, image: Image) -> Tensor:
        """Where in `chunk` the image has placeholders."""
        assert self._vision is not None
        start = max(0, image.start - chunk.start)
        tokens = np.frombuffer(chunk.tokens, np.int32)[start : image.end - chunk.start]
        return torch.from_numpy(start + np.flatnonzero(tokens == self._vision.image_token))

    def _embeddings(self, chunk: Chunk, image: Image, count: int) -> Tensor:
        """Only a rank that is slower than rank 0 has to wait here."""
        first, encoding = self._encodings[chunk.request_id, image.start]
        rest = encoding.result()[(chunk.placeholders_behind if image.start < chunk.start else 0) - first :]
        if count > len(rest) or (image.end <= chunk.end and count < len(rest)):
            raise RequestError("prompt", "an image's placeholders are not as many as its embeddings")
        if rest.is_cuda:  # or once it is dropped, the encoder's stream could reuse its memory under this step
            rest.record_stream(torch.cuda.current_stream(rest.device))
        return rest[:count]


def _moves(chunks: Sequence[Chunk], first_rows: Sequence[int]) -> Tensor:
    """See `Inserts`. A grid's tokens all have the position of its first, plus their row or their column."""
    moves = np.zeros((3, sum(len(chunk.tokens) for chunk in chunks)), np.int32)
    for chunk, first in zip(chunks, first_rows, strict=False):
        own = moves[:, first : first + len(chunk.tokens)]
        for image in chunk.images:
            inside = np.arange(max(image.start, chunk.start), min(image.end, chunk.end))
            index = inside - image.start
            own[:, inside - chunk.start] += np.stack([0 * index, *np.divmod(index, image.columns)]) - index
            own[:, image.end - chunk.start :] -= image.positions_saved
    return torch.from_numpy(moves)
