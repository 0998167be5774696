"""Turns what a request gives for each image into checked pixels, within the limits of one request."""

import base64
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import sha256
from io import BytesIO
from urllib.parse import unquote_to_bytes

import numpy as np
from PIL import Image, UnidentifiedImageError

from kvrelay.checkpoint.image_processor import FORMATS, as_seen, pack, unpack
from kvrelay.core.hashing import digest
from kvrelay.errors import RequestError
from kvrelay.frontend.images import fetch
from kvrelay.system.sizes import MIB, format_size

MAX_IMAGES = 64
MAX_FILE_BYTES = 20 * MIB
MAX_REQUEST_FILE_BYTES = 64 * MIB
MAX_SIDE = 65_535
"""Resizing takes memory for each pixel of a side, however thin the image."""
MAX_PIXELS = 64_000_000
MAX_REQUEST_PIXELS = 128_000_000

_CHANNEL_COUNTS = (1, 3, 4)


@dataclass(frozen=True, slots=True)
class Picture:
    size: tuple[int, int]
    """(width, height), once upright."""
    digest: bytes | None
    """Of the pixels, so neither the file's format nor its metadata has a say."""
    data: bytes


@dataclass(frozen=True, slots=True)
class Undecoded:
    """An image that is within the limits, by its header."""

    size: tuple[int, int]
    """As stored, so perhaps on its side."""
    content: bytes | Image.Image
    is_hashable: bool = True

    def decode(self) -> Picture:
        """In full, so that a broken file is refused before it takes the engine's time."""
        content = self.content
        with _decoding():
            image = unpack(content) if isinstance(content, bytes) else as_seen(content)
        data = content if isinstance(content, bytes) else pack(image)
        return Picture(image.size, _hash_pixels(image) if self.is_hashable else None, data)


class PictureReader:
    """For the images of one request, which share its limits and its deadline."""

    def __init__(self, fetcher: fetch.Fetcher) -> None:
        self._fetcher = fetcher
        self._fetch_seconds_left = fetch.FETCH_TIMEOUT_S
        self._file_bytes = 0
        self._pixels = 0

    def open(self, source: object) -> Undecoded:
        match source:
            case str():
                return self._open_file(self._resolve(source.strip()))
            case bytes() | bytearray() | memoryview():
                return self._open_file(bytes(source))
            case Image.Image():
                return Undecoded(self._checked_size(source), source)
        image = _from_array(source)
        # Of any other object we only know what it gave when asked, and nothing is shared on its word.
        return Undecoded(self._checked_size(image), image, is_hashable=isinstance(source, np.ndarray))

    def _resolve(self, url: str) -> bytes:
        if url[:5].lower() == "data:":
            return _decode_data_url(url)
        if not url[:8].lower().startswith(("http://", "https://")):
            raise _refusal("its URL must start with data:, http:// or https://")
        began = time.monotonic()
        file = self._fetcher.fetch(url, MAX_FILE_BYTES, self._fetch_seconds_left)
        self._fetch_seconds_left -= time.monotonic() - began
        return file

    def _open_file(self, file: bytes) -> Undecoded:
        self._file_bytes += len(file)
        if len(file) > MAX_FILE_BYTES:
            raise _refusal(f"its file is larger than {format_size(MAX_FILE_BYTES)}")
        if self._file_bytes > MAX_REQUEST_FILE_BYTES:
            raise _refusal(f"a request's image files may have {format_size(MAX_REQUEST_FILE_BYTES)} in all")
        with _decoding():
            header = Image.open(BytesIO(file), formats=FORMATS)
        return Undecoded(self._checked_size(header), file)

    def _checked_size(self, image: Image.Image) -> tuple[int, int]:
        width, height = image.size
        self._pixels += width * height
        if not 0 < width * height <= MAX_PIXELS:
            raise _refusal(f"it is {width} by {height}, and an image may have from 1 to {MAX_PIXELS:,} pixels")
        if max(width, height) > MAX_SIDE:
            raise _refusal(f"it is {width} by {height}, and a side may have {MAX_SIDE:,} pixels")
        if self._pixels > MAX_REQUEST_PIXELS:
            raise _refusal(f"a request's images may have {MAX_REQUEST_PIXELS:,} pixels in all")
        return width, height


def _decode_data_url(url: str) -> bytes:
    """The declared type is ignored, since clients often call every image a JPEG."""
    header, comma, payload = url.partition(",")
    if not comma or not header.lower().endswith(";base64"):
        raise _refusal("a data: URL must have the form data:image/png;base64,...")
    try:
        # As tools write it: wrapped in lines, percent-encoded, unpadded, or in the alphabet for URLs.
        letters = b"".join(unquote_to_bytes(payload).split()).rstrip(b"=")
        return base64.b64decode(letters + b"=" * (-len(letters) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise _refusal("its data: URL is not valid base64") from None


def _from_array(source: object) -> Image.Image:
    if not hasattr(source, "__array__") and not hasattr(source, "__array_interface__"):
        raise _refusal(f"it must be a URL, a file's bytes, a PIL image or an array, not {type(source).__name__}")
    with _decoding():
        array = np.asarray(source)
    if array.ndim == 2:
        array = array[..., None]
    elif array.ndim == 3 and array.shape[2] not in _CHANNEL_COUNTS and len(array) in _CHANNEL_COUNTS:
        array = np.moveaxis(array, 0, 2)
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] not in _CHANNEL_COUNTS:
        raise _refusal(f"an array must be uint8 with 1, 3 or 4 channels, not {array.dtype} of shape {array.shape}")
    with _decoding():
        return Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)


def _hash_pixels(image: Image.Image) -> bytes:
    return digest(width=image.width, height=image.height, rgb=sha256(image.tobytes()).digest())


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise _refusal(f"its file is none of {', '.join(FORMATS)}") from None
    except Image.DecompressionBombError:
        raise _refusal(f"an image may have from 1 to {MAX_PIXELS:,} pixels, and it has far more") from None
    except Exception as error:  # Pillow's decoders raise many kinds for a bad file
        raise _refusal(f"it cannot be decoded: {error}") from None


def _refusal(reason: str) -> RequestError:
    return RequestError("messages", reason)
