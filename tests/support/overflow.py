"""A float16 model in which one token overflows, though all weights are finite."""

import torch
from safetensors.torch import load_file, save_file

from tests.support.models import random_prompt

HOT = 7
"""The token. Only its embedding has anything in the first dimension."""


def save_overflowing_model(folder, source, part="v_proj"):
    """A copy of the model in `source`, whose first layer's `part` gives infinity for `HOT` alone."""
    tensors = {name: tensor.half() for name, tensor in load_file(source / "model.safetensors").items()}
    embeddings = tensors["model.embed_tokens.weight"]
    embeddings[:, 0], embeddings[HOT] = 0, 0
    embeddings[HOT, 0] = 1
    tensors[f"model.layers.0.self_attn.{part}.weight"][-1, 0] = 60000
    tensors["lm_head.weight"][HOT] = 0  # so that no reply has it by chance
    assert all(torch.isfinite(tensor).all() for tensor in tensors.values())
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text((source / "config.json").read_text().replace("float32", "float16"))
    return folder


def clean_prompt(length, seed=0):
    return [token + 1 if token == HOT else token for token in random_prompt(length, seed)]
