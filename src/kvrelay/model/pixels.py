"""Image files to pixels. The front checks an image with the same code that the engine later reads it with."""

from io import BytesIO

import numpy as np
from PIL import Image, ImageOps

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_RAW_FORMAT = "PPM"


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
