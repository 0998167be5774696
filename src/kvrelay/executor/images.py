"""Puts the embeddings of images in the place of their placeholders. Only images in a step's chunks are encoded."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kvrelay.core.request import Image
from kvrelay.core.step import Chunk
from kvrelay.errors import RequestError
from kvrelay.kernels.paged import upload
from kvrelay.model.paged_model import Inserts
from kvrelay.model.vision import Vision

_MAX_UNFINISHED = 8


class ImageRows:
    def __init__(self, vision: Vision | None) -> None:
        self._vision = vision
        self._unfinished: OrderedDict[tuple[int, int], Tensor] = OrderedDict()
        """By request and first token: the images that a chunk ended in."""
        self._num_encoded = 0

    def inserts(
        self, chunks: Sequence[Chunk], first_rows: Sequence[int], failures: dict[int, str]
    ) -> tuple[Inserts | None, int]:
        """Also gives how many images were encoded. A request whose image cannot be is added to `failures`."""
        self._num_encoded, rows, embeddings = 0, [], []
        for chunk, first in zip(chunks, first_rows, strict=False) if self._vision else ():
            for image in chunk.images:
                try:
                    places, values = self._part_in(chunk, image)
                except RequestError as error:
                    failures[chunk.request_id] = str(error)
                    break
                rows.append(first + places)
                embeddings.append(values)
        if not rows:
            return None, self._num_encoded
        values = torch.cat(embeddings)
        return Inserts(upload(torch.cat(rows), values.device), values), self._num_encoded

    def _part_in(self, chunk: Chunk, image: Image) -> tuple[Tensor, Tensor]:
        """Where in `chunk` the image has placeholders, and their embeddings."""
        assert self._vision is not None
        start = max(0, image.start - chunk.start)
        tokens = np.frombuffer(chunk.tokens, np.int32)[start : image.end - chunk.start]
        places = torch.from_numpy(start + np.flatnonzero(tokens == self._vision.image_token))
        behind = chunk.placeholders_behind if image.start < chunk.start else 0
        embeddings = self._embeddings(self._vision, chunk, image)[behind:]
        if len(places) > len(embeddings) or (image.end <= chunk.end and len(places) < len(embeddings)):
            raise RequestError("prompt", "an image's placeholders are not as many as its embeddings")
        return places, embeddings[: len(places)]

    def _embeddings(self, vision: Vision, chunk: Chunk, image: Image) -> Tensor:
        key = (chunk.request_id, image.start)
        embeddings = self._unfinished.pop(key, None)
        if embeddings is None:
            embeddings = vision.encode(image.data)
            self._num_encoded += 1
        if image.end > chunk.end:
            self._unfinished[key] = embeddings
            if len(self._unfinished) > _MAX_UNFINISHED:
                self._unfinished.popitem(last=False)
        return embeddings
