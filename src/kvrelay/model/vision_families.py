"""Each family's encoder of images, made of transformers' own modules."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import MODEL_MAPPING, AutoModelForCausalLM

from kvrelay.checkpoint.image_processor import FixedSize, Patching, Tiling
from kvrelay.errors import ConfigError, RequestError
from kvrelay.model.vision import Pixels, Vision

_TILES_AT_ONCE = 8
"""Bounds the encoder's activations, which must fit beside the KV cache."""

LoadPart = Callable[[str, type, Any], Any]
"""From (its name in the checkpoint, its class, its config) to a module with its weights."""


class Idefics3Vision(Vision):
    _processor: Tiling

    def __init__(self, whole: Any, folder: Path) -> None:
        super().__init__(whole.model.vision_model, whole.config, tiling := Tiling.read(folder))
        self.connector = whole.model.connector
        tokens = (tiling.tile_edge // self.config.patch_size) ** 2 / whole.config.scale_factor**2
        if tokens != tiling.tokens_per_tile:
            raise ConfigError(
                f"the processor's image_seq_len is {tiling.tokens_per_tile}, but the model makes {tokens:g} tokens "
                f"of a tile of {tiling.tile_edge} pixels"
            )

    def _prepare(self, image: Image.Image) -> Pixels:
        return self._processor.cut(image)

    def _largest_shape(self) -> tuple[int, ...]:
        return _TILES_AT_ONCE, self._processor.tile_edge, self._processor.tile_edge

    def _embed(self, pixels: Pixels, first: int) -> Tensor:
        """Tiles are encoded each by itself, so those that a hit covers are left out."""
        first_tile, behind = divmod(first, self._processor.tokens_per_tile)
        if first_tile >= len(pixels):
            raise RequestError("prompt", "an image has more placeholders than embeddings")
        starts = range(first_tile, len(pixels), _TILES_AT_ONCE)
        return torch.cat([self._embed_tiles(pixels[start : start + _TILES_AT_ONCE]) for start in starts])[behind:]

    def _embed_tiles(self, tiles: Pixels) -> Tensor:
        channels_first = self._normalized(tiles).permute(0, 3, 1, 2).contiguous()
        features: Tensor = self.connector(self.tower(pixel_values=channels_first).last_hidden_state)
        return features.flatten(0, 1)


class Gemma3Vision(Vision):
    _processor: FixedSize

    def __init__(self, config: Any, folder: Path, load: LoadPart) -> None:
        from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector

        processor, edge = FixedSize.read(folder), config.vision_config.image_size
        _check_agree(processor, height=edge, width=edge, image_seq_length=config.mm_tokens_per_image)
        super().__init__(load("vision_tower", _tower_class(config), config.vision_config), config, processor)
        self.connector = load("multi_modal_projector", Gemma3MultiModalProjector, config)

    def _prepare(self, image: Image.Image) -> Pixels:
        return self._processor.resize(image)

    def _largest_shape(self) -> tuple[int, ...]:
        return self._processor.height, self._processor.width

    def _embed(self, pixels: Pixels, first: int) -> Tensor:
        channels_first = self._normalized(pixels).permute(2, 0, 1).contiguous()
        features: Tensor = self.connector(self.tower(pixel_values=channels_first[None]).last_hidden_state)
        return features[0, first:]


class Qwen35Vision(Vision):
    shaping_keys = ("hidden_act", "num_heads", "rope_parameters")
    has_grids = True
    _processor: Patching

    def __init__(self, config: Any, folder: Path, load: LoadPart) -> None:
        processor, own = Patching.read(folder), config.vision_config
        sizes = {"patch_size": own.patch_size, "temporal_patch_size": own.temporal_patch_size}
        _check_agree(processor, merge_size=own.spatial_merge_size, **sizes)
        if config.text_config.rope_parameters.get("mrope_interleaved") is False:  # transformers always interleaves
            raise ConfigError("mrope_interleaved false is not supported with images")
        super().__init__(load("visual", _tower_class(config), own), config, processor)

    def _prepare(self, image: Image.Image) -> Pixels:
        return self._processor.resize(image)

    def _largest_shape(self) -> tuple[int, ...]:
        edge = self._processor.token_edge
        return (math.ceil(math.sqrt(self._processor.max_pixels) / edge) * edge,) * 2

    def _embed(self, pixels: Pixels, first: int) -> Tensor:
        """The tower takes a video's patches, token by token. An image is one whose frames are alike."""
        size, merged, frames = self._processor.patch_size, self._processor.merge_size, self.config.temporal_patch_size
        rows, columns = (side // self._processor.token_edge for side in pixels.shape[:2])
        patches = self._normalized(pixels).view(rows, merged, size, columns, merged, size, 3, 1)
        patches = patches.permute(0, 3, 1, 4, 6, 7, 2, 5).expand(-1, -1, -1, -1, -1, frames, -1, -1)
        grid = torch.tensor([[1, rows * merged, columns * merged]], device=patches.device)
        features: Tensor = self.tower(patches.flatten(4).flatten(0, 3), grid_thw=grid).pooler_output
        return features[first:]


BESIDE_A_LANGUAGE_MODEL: dict[str, Callable[[Any, Path, LoadPart], Vision]] = {
    "gemma3": Gemma3Vision,
    "qwen3_5": Qwen35Vision,
}
"""By `Wrapper.images`. Each takes the whole model's config."""


def as_language_model(whole: Any, folder: Path) -> Any:
    """transformers' causal LM around the decoder and the head of an Idefics3, with a `Vision` as its `vision`."""
    decoder = whole.model.text_model
    with torch.device("meta"):
        module = AutoModelForCausalLM.from_config(
            decoder.config, attn_implementation=decoder.config._attn_implementation
        )
    module.model, module.lm_head = decoder, whole.lm_head
    module.vision = Idefics3Vision(whole, folder)
    return module


def _tower_class(config: Any) -> type:
    tower: type = MODEL_MAPPING[type(config.vision_config)]
    return tower


def _check_agree(processor: object, **of_model: int) -> None:
    for key, value in of_model.items():
        if (stated := getattr(processor, key)) != value:
            raise ConfigError(f"the image processor's {key} is {stated}, but the model's is {value}")
