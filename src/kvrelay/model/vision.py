"""Idefics3 (SmolVLM), taken apart into a plain language model and the encoder of its images."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from kvrelay.checkpoint.image_processor import Tiling, unpack
from kvrelay.errors import ConfigError, RequestError

_TILES_AT_ONCE = 8
"""Bounds the encoder's activations, which must fit beside the KV cache."""


class Vision(nn.Module):
    def __init__(self, whole: Any, tiling: Tiling) -> None:
        super().__init__()
        self.tower = whole.model.vision_model
        self.connector = whole.model.connector
        self.config = whole.config.vision_config
        self.image_token: int = whole.config.image_token_id
        self._tiling = tiling
        self._stream: torch.cuda.Stream | None = None
        tokens = (tiling.tile_edge // self.config.patch_size) ** 2 / whole.config.scale_factor**2
        if tokens != tiling.tokens_per_tile:
            raise ConfigError(
                f"the processor's image_seq_len is {tiling.tokens_per_tile}, but the model makes {tokens:g} tokens "
                f"of a tile of {tiling.tile_edge} pixels"
            )

    @torch.inference_mode()
    def encode(self, data: bytes, first: int = 0) -> Tensor:
        """[tokens, width]: the embeddings that stand in for an image's `image_token`s, from the `first` on.

        Tiles are encoded each by itself, so those that a hit covers are left out.
        """
        first_tile, behind = divmod(first, self._tiling.tokens_per_tile)
        try:
            pixels = self._tiling.cut(unpack(data))
        except Exception as error:  # Pillow raises many kinds, MemoryError among them, and none should end the engine
            raise RequestError("messages", f"an image cannot be cut into tiles: {error!r}") from None
        if first_tile >= len(pixels):
            raise RequestError("prompt", "an image has more placeholders than embeddings")
        with self._on_own_stream():
            tiles = torch.from_numpy(pixels[first_tile:]).to(self.tower.device)
            return torch.cat([self._encode_tiles(some) for some in tiles.split(_TILES_AT_ONCE)]).flatten(0, 1)[behind:]

    @torch.inference_mode()
    def rehearse(self) -> None:
        """Takes the most working memory that any image can."""
        edge = self._tiling.tile_edge
        with self._on_own_stream():
            self._encode_tiles(torch.zeros(_TILES_AT_ONCE, edge, edge, 3, dtype=torch.uint8, device=self.tower.device))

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

    def _encode_tiles(self, tiles: Tensor) -> Tensor:
        tiling, values = self._tiling, tiles.float()
        if tiling.do_rescale:
            values = values * tiling.rescale_factor
        if tiling.do_normalize:
            values = (values - values.new_tensor(tiling.image_mean)) / values.new_tensor(tiling.image_std)
        channels_first = values.permute(0, 3, 1, 2).to(self.tower.dtype).contiguous()
        features: Tensor = self.connector(self.tower(pixel_values=channels_first).last_hidden_state)
        return features


def as_language_model(whole: Any, folder: Path) -> Any:
    """transformers' causal LM around the decoder and the head of `whole`, with a `Vision` as its `vision`."""
    decoder = whole.model.text_model
    with torch.device("meta"):
        module = AutoModelForCausalLM.from_config(
            decoder.config, attn_implementation=decoder.config._attn_implementation
        )
    module.model, module.lm_head = decoder, whole.lm_head
    module.vision = Vision(whole, Tiling.read(folder))
    return module


def vision_of(module: Any) -> Vision | None:
    return getattr(module, "vision", None)
