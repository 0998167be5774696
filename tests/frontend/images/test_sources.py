"""What may stand for an image, what its digest follows, and the limits."""

import base64
import shutil
import struct
import subprocess
import sys
import zlib
from urllib.parse import quote

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from kvrelay.checkpoint.image_processor import unpack
from kvrelay.errors import RequestError
from kvrelay.frontend.images.prompter import load_image_prompter
from kvrelay.frontend.images.sources import MAX_FILE_BYTES
from tests.support.adapters import edit_json
from tests.support.images import IMAGE_TOKEN, Unhashable, data_url, file_of, picture, template_ids

PICTURE = picture()
PNG = file_of(PICTURE)


def read(prompter, *sources):
    return prompter.expand([IMAGE_TOKEN] * len(sources), sources)[1]


def pixels_of(image):
    return np.asarray(unpack(image.data))


def png_claiming(width, height):
    """A header that promises far more than the file holds."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


def test_one_picture_has_one_digest_however_it_comes(prompter):
    turned, exif = PICTURE.transpose(Image.Transpose.ROTATE_90), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    letters = base64.b64encode(PNG).decode()
    images = read(
        prompter,
        PICTURE,
        PICTURE.convert("RGBA"),
        np.asarray(PICTURE),
        np.moveaxis(np.asarray(PICTURE), 2, 0),
        PNG,
        file_of(PICTURE, "WEBP", lossless=True),
        file_of(turned, exif=exif),
        data_url(PICTURE),
        f"DATA:image/jpeg;charset=utf-8;BASE64,{quote(letters, safe='')}\n",
        f"data:image/png;base64,{base64.encodebytes(PNG).decode()}",
        f"data:;base64,{base64.urlsafe_b64encode(PNG).decode().rstrip('=')}",
    )

    assert len({image.digest for image in images}) == 1
    assert all(np.array_equal(pixels_of(image), PICTURE) for image in images)


@pytest.mark.parametrize(
    ("mode", "format"), [("RGB", "JPEG"), ("CMYK", "JPEG"), ("L", "JPEG"), ("P", "GIF"), ("1", "PNG")]
)
def test_files_in_other_modes_are_read_as_rgb(mode, format, prompter, tmp_path):
    PICTURE.convert(mode).save(tmp_path / "file", format)
    [image] = read(prompter, (tmp_path / "file").read_bytes())
    assert np.array_equal(pixels_of(image), Image.open(tmp_path / "file").convert("RGB"))


def test_transparency_shows_white_and_sixteen_bits_are_scaled(prompter):
    clear = file_of(Image.new("RGBA", (4, 4), (9, 9, 9, 0)))
    deep = file_of(Image.fromarray(np.full((4, 4), 0x8000, np.uint16)))
    assert [np.unique(pixels_of(image)).tolist() for image in read(prompter, clear, deep)] == [[255], [128]]


def test_a_digest_follows_each_pixel_and_the_shape(prompter):
    touched = np.array(PICTURE)
    touched[-1, -1, -1] ^= 1
    images = read(prompter, PICTURE, touched, np.asarray(PICTURE).reshape(60, 40, 3))
    assert len({image.digest for image in images}) == 3


@pytest.mark.parametrize(
    "changes", [{"resample": 2}, {"image_mean": [0.5, 0.5, 0.4]}, {"size": {"longest_edge": 94}}, {"do_rescale": False}]
)
def test_a_digest_follows_the_processors_settings(changes, vlm, prompter, tmp_path):
    folder = shutil.copytree(vlm, tmp_path / "model")
    edit_json(folder / "preprocessor_config.json", **changes)
    assert read(load_image_prompter(folder, ()), PICTURE)[0].digest != read(prompter, PICTURE)[0].digest


def test_golden_digest(prompter):
    [image] = read(prompter, np.arange(72, dtype=np.uint8).reshape(4, 6, 3))
    assert image.digest.hex() == "8bd90ced18ce46b471d9ce3bef60f7c5be383238807129b31481b4feeed1d39f"


@pytest.mark.parametrize("source", [Unhashable(PICTURE), torch.tensor(np.array(PICTURE)).permute(2, 0, 1)])
def test_what_can_only_be_converted_has_no_digest(source, prompter):
    [image] = read(prompter, source)
    assert image.digest is None
    assert np.array_equal(pixels_of(image), PICTURE)


BAD_SOURCES = {
    "must start with data:": "picture.png",
    "must have the form": "data:image/png,abc",
    "not valid base64": "data:image/png;base64,ab*d\ud800",
    "none of PNG, JPEG, WEBP, GIF": file_of(PICTURE, "TIFF"),
    "its file is none of": "data:image/png;base64,",
    "cannot be decoded": PNG[: len(PNG) // 2],
    "9000 by 8000": png_claiming(9000, 8000),
    "50000000 by 1, and a side may have 65,535": png_claiming(50_000_000, 1),
    "1 by 65536": Image.new("1", (1, 65_536)),
    "far more": png_claiming(100_000, 100_000),
    "0 by 0": Image.new("RGB", (0, 0)),
    "larger than 20": PNG + bytes(MAX_FILE_BYTES),
    "not float64": np.zeros((8, 8, 3)),
    r"shape \(8, 8, 5\)": np.zeros((8, 8, 5), np.uint8),
    "not NoneType": None,
}


@pytest.mark.parametrize("words", BAD_SOURCES)
def test_a_bad_image_is_refused_by_its_number(words, prompter):
    with pytest.raises(RequestError, match=f"image 2: .*{words}"):
        read(prompter, PICTURE, BAD_SOURCES[words])


@pytest.mark.parametrize(
    ("limit", "for_one"),
    [("MAX_REQUEST_PIXELS", 60 * 40), ("MAX_REQUEST_FILE_BYTES", len(PNG))],
    ids=["pixels", "bytes"],
)
def test_the_images_of_a_request_share_its_limits(limit, for_one, prompter, monkeypatch):
    monkeypatch.setattr(f"kvrelay.frontend.images.sources.{limit}", 2 * for_one)
    assert len(read(prompter, PNG, PNG)) == 2
    with pytest.raises(RequestError, match=r"image 3: a request's .* in all"):
        read(prompter, PNG, PNG, PNG)


def test_a_prompt_that_is_too_long_is_refused_by_its_headers(prompter):
    broken, ids = PNG[: len(PNG) // 2], [7, IMAGE_TOKEN, IMAGE_TOKEN]
    length = len(prompter.expand(ids, [PNG, PNG])[0])
    assert len(prompter.expand(ids, [PNG, PNG], length)[0]) == length
    for sources, context in [([broken, broken], length - 1), ([PNG, "never opened"], length // 2), ([None] * 2, 20)]:
        with pytest.raises(RequestError, match=f"maximum context length is {context}"):
            prompter.expand(ids, sources, context)


def test_too_many_images_are_refused_unread(prompter):
    with pytest.raises(RequestError, match="65 images are too many"):
        read(prompter, *[None] * 65)


@pytest.mark.parametrize("sources", [[], [PICTURE]])
def test_an_image_token_with_no_image_is_refused(sources, prompter):
    with pytest.raises(RequestError, match="may not hold <image>"):
        prompter.expand(template_ids([*sources, "Hi"], ["An <image>"]), sources)


def test_an_image_that_the_template_left_out_is_refused(prompter):
    with pytest.raises(RequestError, match="only 0 of the 1"):
        prompter.expand(template_ids(["Hello"]), [PICTURE])


def test_the_front_imports_pillow_only_for_images_and_torch_never(llama, vlm):
    program = f"""
import sys, pathlib
from kvrelay.frontend.images.prompter import load_image_prompter
load_image_prompter(pathlib.Path({str(llama)!r}), ())
assert "PIL" not in sys.modules
load_image_prompter(pathlib.Path({str(vlm)!r}), ()).expand([{IMAGE_TOKEN}], [{PNG!r}])
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
