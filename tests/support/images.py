"""A tiny random SmolVLM, pictures for it, and transformers' own answers."""

import base64
import json
import shutil
from functools import cache
from io import BytesIO

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, Idefics3Config, Idefics3Processor, PreTrainedTokenizerFast
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from kvrelay.checkpoint.files import resolve_model
from tests.support.adapters import edit_json

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE_TOKEN = 49190
TILE_TOKENS = 16


def copy_processor(folder, **changes):
    """SmolVLM's files without its weights. `changes` are to the image processor."""
    for path in resolve_model(SMOL_VLM, weights=False).glob("*.json"):
        shutil.copyfile(path, folder / path.name)
    edit_json(folder / "preprocessor_config.json", **changes)
    return folder


def save_tiny_vlm(folder, seed=0):
    """Has SmolVLM's tokenizer and template. An image is up to 3 by 3 tiles of 32 pixels, and the overview."""
    copy_processor(folder, size={"longest_edge": 96}, max_image_size={"longest_edge": 32})
    edit_json(folder / "processor_config.json", image_seq_len=TILE_TOKENS)
    # Large weights make attention sharp, so that another image changes the greedy answer.
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "initializer_range": 0.3}
    text = {"model_type": "llama", "vocab_size": 49280, "num_hidden_layers": 2, "num_key_value_heads": 2}
    config = Idefics3Config(
        text_config={**shape, **text, "head_dim": 16, "max_position_embeddings": 4096, "pad_token_id": 2},
        vision_config={**shape, "num_hidden_layers": 1, "image_size": 32, "patch_size": 4},
        image_token_id=IMAGE_TOKEN,
        scale_factor=2,
        pad_token_id=2,
    )
    model = AutoModelForImageTextToText.from_config(config)
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.data = 0.3 * torch.randn(parameter.shape, generator=generator)
    model.save_pretrained(folder)
    return folder


def picture(width=60, height=40, seed=0):
    """Blotches, which unlike noise are still distinct after resizing."""
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def file_of(image, format="PNG", **options):
    file = BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(image, format="PNG"):
    return f"data:image/{format.lower()};base64,{base64.b64encode(file_of(image, format)).decode()}"


@cache
def _tokenizer():
    return PreTrainedTokenizerFast.from_pretrained(resolve_model(SMOL_VLM, weights=False))


def reference_processor(folder):
    """Built by hand, since some releases' AutoProcessor needs torchvision."""
    tile_tokens = json.loads((folder / "processor_config.json").read_text())["image_seq_len"]
    return Idefics3Processor(Idefics3ImageProcessorPil.from_pretrained(folder), _tokenizer(), tile_tokens)


@cache
def reference_vlm(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def chat_text(*turns):
    """Each turn is a list of strings and images. The user speaks first."""
    messages = [
        {
            "role": ("user", "assistant")[index % 2],
            "content": [
                {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in turn
            ],
        }
        for index, turn in enumerate(turns)
    ]
    return _tokenizer().apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


def template_ids(*turns):
    """With one image token for each image."""
    return _tokenizer().encode(chat_text(*turns), add_special_tokens=False)


def images_in(*turns):
    return [part for turn in turns for part in turn if not isinstance(part, str)]


def reference_inputs(folder, *turns):
    images = images_in(*turns)
    return reference_processor(folder)(text=chat_text(*turns), images=[images] if images else None, return_tensors="pt")


def reference_reply(folder, *turns, count=8, model=None):
    inputs = reference_inputs(folder, *turns)
    out = (model or reference_vlm(folder)).generate(**inputs, max_new_tokens=count, do_sample=False, eos_token_id=None)
    return out[0, inputs["input_ids"].shape[1] :].tolist()


class Unhashable:
    """Can only be converted, like a lazy array."""

    def __init__(self, image):
        self._image = image

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self._image)
