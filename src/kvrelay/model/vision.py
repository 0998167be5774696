"""The encoder of a model's images. `vision_families.py` has what each family adds."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from kvrelay.checkpoint.image_processor import Processor, unpack
from kvrelay.errors import RequestError

Pixels = NDArray[np.uint8]


class Vision(nn.Module):
    shaping_keys: ClassVar[tuple[str, ...]] = ("hidden_act", "layer_norm_eps", "num_attention_heads")
    """Those of its `config` that shape its embeddings, and that its weights do not show."""
    has_grids: ClassVar[bool] = False
    """Whether RoPE turns an image's tokens by their row and column."""

    def __init__(self, tower: Any, whole_config: Any, processor: Processor) -> None:
        super().__init__()
        self.tower, self.config = tower, whole_config.vision_config
        self.image_token: int = whole_config.image_token_id
        self._processor = processor
        self._stream: torch.cuda.Stream | None = None

    @torch.inference_mode()
    def encode(self, data: bytes, first: int = 0) -> Tensor:
        """[tokens, width]: the embeddings that stand in for an image's `image_token`s, from the `first` on."""
        try:
            pixels = self._prepare(unpack(data))
        except Exception as error:  # Pillow raises many kinds, MemoryError among them, and none should end the engine
            raise RequestError("messages", f"an image cannot be cut or resized: {error!r}") from None
        with self._on_own_stream():
            return self._embed(pixels, first)

    @torch.inference_mode()
    def rehearse(self) -> None:
        """Takes the most working memory that any image can."""
        with self._on_own_stream():
            self._embed(np.zeros((*self._largest_shape(), 3), np.uint8), 0)

    def _prepare(self, image: Image.Image) -> Pixels:
        """With RGB in the last dimension."""
        raise NotImplementedError

    def _largest_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def _embed(self, pixels: Pixels, first: int) -> Tensor:
        raise NotImplementedError

    def _normalized(self, pixels: Pixels) -> Tensor:
        processor, values = self._processor, torch.from_numpy(pixels).to(self.tower.device).float()
        if processor.do_rescale:
            values = values * processor.rescale_factor
        if processor.do_normalize:
            values = (values - values.new_tensor(processor.image_mean)) / values.new_tensor(processor.image_std)
        return values.to(self.tower.dtype)

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """So that steps do not queue behind the encoder. Its work is done when this ends."""
        if self.tower.device.type != "cuda":
            yield
            return
        self._stream = self._stream or torch.cuda.Stream(self.tower.device)
        self._stream.wait_stream(torch.cuda.default_stream(self.tower.device))  # the weights were written there
        with torch.cuda.stream(self._stream):
            yield
        self._stream.synchronize()


def vision_of(module: Any) -> Vision | None:
    return getattr(module, "vision", None)
