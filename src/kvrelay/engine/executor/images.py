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
        self._unfinished: OrderedDict[tuple[int, int, int], Tensor] = OrderedDict()
        """The rest of each image that a chunk ended in, by request, the image's start, and the placeholders behind."""
        self._num_encoded = 0

    def inserts(
        self, chunks: Sequence[Chunk], first_rows: Sequence[int], failures: dict[int, str]
    ) -> tuple[Inserts | None, int]:
        """Also gives how many images were encoded. A request whose image cannot be is added to `failures`."""
        self._num_encoded, rows, embeddings = 0, [], []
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
        if not rows:
            return None, self._num_encoded
        values = torch.cat(embeddings)
        return Inserts(upload(torch.cat(rows), values.device), values), self._num_encoded

    def _places(self, chunk: Chunk, image: Image) -> Tensor:
        """Where in `chunk` the image has placeholders."""
        assert self._vision is not None
        start = max(0, image.start - chunk.start)
        tokens = np.frombuffer(chunk.tokens, np.int32)[start : image.end - chunk.start]
        return torch.from_numpy(start + np.flatnonzero(tokens == self._vision.image_token))

    def _embeddings(self, chunk: Chunk, image: Image, count: int) -> Tensor:
        assert self._vision is not None
        behind = chunk.placeholders_behind if image.start < chunk.start else 0
        rest = self._unfinished.pop((chunk.request_id, image.start, behind), None)
        if rest is None:
            rest = self._vision.encode(image.data, behind)
            self._num_encoded += 1
        if count > len(rest) or (image.end <= chunk.end and count < len(rest)):
            raise RequestError("prompt", "an image's placeholders are not as many as its embeddings")
        if image.end > chunk.end:
            self._unfinished[chunk.request_id, image.start, behind + count] = rest[count:]
            if len(self._unfinished) > _MAX_UNFINISHED:
                self._unfinished.popitem(last=False)
        return rest[:count]
