"""Image files to pixels, and pixels to the sizes that each family's encoder takes.

The front end checks an image and counts its tokens with the same code that the engine later reads it with.
"""

import math
from io import BytesIO
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from pydantic import AliasChoices, AliasPath, BaseModel, Field, FiniteFloat, PositiveInt, model_validator

from kvrelay.checkpoint.json_files import parse, read_json
from kvrelay.core.hashing import digest
from kvrelay.core.layout import ceil_div

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_RAW_FORMAT = "PPM"

_Size = tuple[int, int]
"""(width, height)"""
_ForEachChannel = tuple[FiniteFloat, FiniteFloat, FiniteFloat] | FiniteFloat


def pack(image: Image.Image) -> bytes:
    """For pixels that came with no file. Uncompressed, as they only cross to the engine."""
    file = BytesIO()
    image.save(file, _RAW_FORMAT)
    return file.getvalue()


def unpack(data: bytes) -> Image.Image:
    """Takes a file in one of `FORMATS`, or what `pack` gave."""
    return as_seen(Image.open(BytesIO(data), formats=(*FORMATS, _RAW_FORMAT)))


def as_seen(image: Image.Image) -> Image.Image:
    """What a viewer shows: upright, on white, in 8-bit RGB."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # converting would clip it to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


class Processor(BaseModel, frozen=True):
    """The settings of a checkpoint's image processor. The defaults are transformers'."""

    resample: Image.Resampling
    do_rescale: bool = True
    rescale_factor: FiniteFloat = 1 / 255
    do_normalize: bool = True
    image_mean: _ForEachChannel = (0.5, 0.5, 0.5)
    image_std: _ForEachChannel = (0.5, 0.5, 0.5)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Older checkpoints keep the image processor's settings in a file of their own."""
        path = folder / "processor_config.json"
        processor = read_json(path) if path.exists() else {}
        images = processor.get("image_processor") or read_json(folder / "preprocessor_config.json")
        return parse(cls, {**images, **processor}, f"the image processor in {folder}")

    def digest(self) -> bytes:
        """A family's own settings come first. Their order is part of the stored keys."""
        values = sorted(self.model_dump(mode="json").items(), key=lambda pair: pair[0] in Processor.model_fields)
        return digest(**{name: repr(value) for name, value in values})


class FixedSize(Processor, frozen=True):
    """Gemma 3's, which stretches every image to one size."""

    height: Annotated[PositiveInt, Field(validation_alias=AliasPath("size", "height"))] = 224
    width: Annotated[PositiveInt, Field(validation_alias=AliasPath("size", "width"))] = 224
    image_seq_length: PositiveInt = 256
    do_resize: Literal[True] = True
    do_pan_and_scan: Annotated[Literal[False] | None, Field(exclude=True)] = None
    resample: Image.Resampling = Image.Resampling.BILINEAR

    def resize(self, image: Image.Image) -> NDArray[np.uint8]:
        return np.array(image.resize((self.width, self.height), self.resample))


class Patching(Processor, frozen=True):
    """Qwen3.5's, which keeps an image's shape. A token stands for a square of `merge_size` patches a side."""

    min_pixels: Annotated[
        PositiveInt, Field(validation_alias=AliasChoices("min_pixels", AliasPath("size", "shortest_edge")))
    ] = 56 * 56
    max_pixels: Annotated[
        PositiveInt, Field(le=1 << 24, validation_alias=AliasChoices("max_pixels", AliasPath("size", "longest_edge")))
    ] = 28 * 28 * 1280
    patch_size: PositiveInt = 14
    merge_size: PositiveInt = 2
    temporal_patch_size: PositiveInt = 2
    do_resize: Literal[True] = True
    resample: Image.Resampling = Image.Resampling.BICUBIC
    image_mean: _ForEachChannel = (0.48145466, 0.4578275, 0.40821073)
    image_std: _ForEachChannel = (0.26862954, 0.26130258, 0.27577711)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if value is not None or not key.endswith("_pixels")}

    @property
    def token_edge(self) -> int:
        return self.patch_size * self.merge_size

    def grid(self, size: _Size) -> _Size:
        """The columns and rows of an image's tokens. Each step rounds as in transformers."""
        edge, pixels = self.token_edge, size[0] * size[1]
        columns, rows = (round(side / edge) for side in size)
        if columns * rows * edge**2 > self.max_pixels:
            columns, rows = (max(1, math.floor(side / math.sqrt(pixels / self.max_pixels) / edge)) for side in size)
        elif columns * rows * edge**2 < self.min_pixels:
            columns, rows = (math.ceil(side * math.sqrt(self.min_pixels / pixels) / edge) for side in size)
        return columns, rows

    def resize(self, image: Image.Image) -> NDArray[np.uint8]:
        columns, rows = self.grid(image.size)
        return np.array(image.resize((columns * self.token_edge, rows * self.token_edge), self.resample))


class Tiling(Processor, frozen=True):
    """Idefics3's, which cuts an image into square tiles."""

    longest_edge: Annotated[int, Field(ge=1, le=4096, validation_alias=AliasPath("size", "longest_edge"))]
    tile_edge: Annotated[PositiveInt, Field(validation_alias=AliasPath("max_image_size", "longest_edge"))]
    tokens_per_tile: Annotated[PositiveInt, Field(validation_alias="image_seq_len")] = 169
    do_resize: Literal[True] = True
    do_image_splitting: bool = True
    resample: Image.Resampling = Image.Resampling.LANCZOS

    def grid(self, size: _Size) -> _Size:
        """The columns and rows of tiles that come before the overview. (0, 0) if the overview is the only tile."""
        columns, rows = (edge // self.tile_edge for edge in self._canvas(self._scaled(size)))
        return (columns, rows) if columns * rows > 1 else (0, 0)

    def cut(self, image: Image.Image) -> NDArray[np.uint8]:
        """[tiles, height, width, RGB]. It is resized in the same stages as in training, since each one rounds."""
        scaled, edge = self._scaled(image.size), self.tile_edge
        columns, rows = self.grid(image.size)
        canvas = image.resize(scaled, self.resample).resize(self._canvas(scaled), self.resample)
        corners = [(column * edge, row * edge) for row in range(rows) for column in range(columns)]
        tiles = [canvas.crop((left, top, left + edge, top + edge)) for left, top in corners]
        return np.stack([np.asarray(tile) for tile in (*tiles, canvas.resize((edge, edge), self.resample))])

    def _scaled(self, size: _Size) -> _Size:
        width, height = _with_longest_edge(size, self.longest_edge)
        if size[0] >= size[1]:
            return width, max(1, height + height % 2)
        return max(1, width + width % 2), height

    def _canvas(self, scaled: _Size) -> _Size:
        if not self.do_image_splitting:
            return self.tile_edge, self.tile_edge
        width, height = _with_longest_edge(scaled, self._whole_tiles(max(scaled)))
        return self._whole_tiles(width), self._whole_tiles(height)

    def _whole_tiles(self, pixels: int) -> int:
        return max(1, ceil_div(pixels, self.tile_edge)) * self.tile_edge


def _with_longest_edge(size: _Size, edge: int) -> _Size:
    """Through the ratio in floating point, to round exactly as transformers does."""
    ratio = size[0] / size[1]
    return (edge, int(edge / ratio)) if ratio >= 1 else (int(edge * ratio), edge)
