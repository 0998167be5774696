"""Tiny random models that vLLM can run on a CPU."""

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoTokenizer, LlavaConfig, LlavaProcessor
from transformers.models.clip.image_processing_pil_clip import CLIPImageProcessorPil

from tests.support.models import SMOL, edited_copy, save_tiny_model

IMAGE_TOKEN = 49152
_SHAPE = {"hidden_size": 128, "head_dim": 32, "initializer_range": 0.1}
"""vLLM's CPU attention needs heads of 32 values or more."""


def save_model(folder, model_type="llama", **changes):
    shape = _SHAPE | {"tie_word_embeddings": model_type.startswith("gemma")}
    if model_type in ("qwen2", "phi3"):
        del shape["head_dim"]
    return save_tiny_model(folder, model_type, **shape | changes)


def save_eagle_head(folder, model):
    """The model's first layer, which guesses badly but keeps KV as any head does."""
    weights = load_file(model / "model.safetensors")
    layer = {name.removeprefix("model."): each for name, each in weights.items() if ".layers.0." in name}
    del layer["layers.0.input_layernorm.weight"]
    tensors = dict.fromkeys(weights) | layer | {"fc.weight": 0.1 * torch.randn(128, 256)}
    return edited_copy(model, folder, tensors, num_hidden_layers=1)


def save_llava(folder):
    """An image is 16 tokens."""
    tokenizer = AutoTokenizer.from_pretrained(SMOL, extra_special_tokens={"image_token": "<image>"})
    assert tokenizer.image_token_id == IMAGE_TOKEN
    images = CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    LlavaProcessor(images, tokenizer, 8, "default", num_additional_image_tokens=1).save_pretrained(folder)
    shape = {"intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlavaConfig(
        text_config={"model_type": "llama", "vocab_size": 49216, "num_key_value_heads": 2, **shape, **_SHAPE},
        vision_config={"hidden_size": 128, "image_size": 32, "patch_size": 8, **shape},
        image_token_index=IMAGE_TOKEN,
        image_seq_length=16,
    )
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")  # vLLM knows the names of the published checkpoints
    renamed = {
        name.replace("vision_tower.", "vision_tower.vision_model."): each.clone() for name, each in weights.items()
    }
    save_file(renamed, folder / "model.safetensors")
    return folder
