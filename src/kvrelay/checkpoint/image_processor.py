"""Image files to pixels, and pixels to Idefics3's square tiles.

The front end checks an image and counts its tokens with the same code that the engine later reads it with.
"""

from io import BytesIO
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from pydantic import AliasPath, BaseModel, Field, FiniteFloat, PositiveInt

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


class Tiling(BaseModel, frozen=True):
    """The settings of a checkpoint's image processor. The defaults are transformers'."""

    longest_edge: Annotated[int, Field(ge=1, le=4096, validation_alias=AliasPath("size", "longest_edge"))]
    tile_edge: Annotated[PositiveInt, Field(validation_alias=AliasPath("max_image_size", "longest_edge"))]
    tokens_per_tile: Annotated[PositiveInt, Field(validation_alias="image_seq_len")] = 169
    do_resize: Literal[True] = True
    do_image_splitting: bool = True
    resample: Image.Resampling = Image.Resampling.LANCZOS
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
        return digest(**{name: repr(value) for name, value in self.model_dump(mode="json").items()})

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
