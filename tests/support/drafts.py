"""Draft heads for the tiny models, trained in seconds."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

from examples import distil_eagle3 as example
from kvrelay.config.settings import SpeculativeConfig
from kvrelay.model.drafts.load import load_draft
from kvrelay.model.load import load_module
from tests.support.models import VOCAB, random_prompt, save_tiny_model

TAPS = (0, 1, 1)
DRAFT_VOCAB = 448
KNOWN_PROMPTS = [random_prompt(length, seed=length) for length in (5, 31, 32, 33, 70, 130)]
"""A random model is too chaotic to learn in seconds, so the heads learn its first 40 tokens after these by heart."""

_EPOCHS, _RATE, _DEPTH = 25, 1e-2, 3


def eagle3(folder, **changes):
    """The `speculative_config` for a head."""
    return {"decoding_type": "Eagle3", "speculative_model": str(folder), **changes}


def save_eagle3_head(folder, model, prompts=KNOWN_PROMPTS, epochs=_EPOCHS):
    """Gives the folder of a head for `model`, which drafts well after `prompts`."""
    target = _load(model)
    config = example.head_config(target, TAPS, DRAFT_VOCAB, intermediate_size=128) | {"initializer_range": 0.1}
    torch.manual_seed(0)
    example.distil(target, folder, config, _replies(target, prompts), example.Unrolled(_DEPTH), epochs, _RATE)
    return folder


def save_mtp_model(folder, prompts=KNOWN_PROMPTS, epochs=_EPOCHS):
    """Gives the folder of a GLM-4.5 checkpoint, whose MTP layer drafts well after `prompts`."""
    target, unrolled = _load(save_tiny_model(folder, "glm4_moe")), example.Unrolled(_DEPTH)
    config = json.loads((folder / "config.json").read_text())
    config.pop("num_mtp_layers", None)
    (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))

    head = load_draft(SpeculativeConfig(decoding_type="MTP"), folder, target, unrolled.ATTENTION, dummy=True)
    head.layers[0].mlp.gate.e_score_correction_bias.normal_(std=0.1)
    example.train(head, unrolled, _replies(target, prompts), torch.arange(VOCAB), epochs, _RATE)

    prefix, path = f"model.layers.{target.config.num_hidden_layers}.", folder / "model.safetensors"
    layer = {prefix + name: tensor.clone() for name, tensor in _as_published(head).items()}
    save_file(load_file(path) | layer, folder / "new", metadata={"format": "pt"})
    (folder / "new").replace(path)
    return folder


def _as_published(head):
    tensors = {re.sub(r"^layers\.0\.", "", name): tensor for name, tensor in head.state_dict().items()}
    tensors["shared_head.norm.weight"] = tensors.pop("norm.weight")
    tensors["shared_head.head.weight"] = head.target.lm_head.weight
    tensors["embed_tokens.weight"] = head.target.model.embed_tokens.weight
    gates, ups = tensors.pop("mlp.experts.gate_up_proj").chunk(2, dim=1)
    for part, matrices in {"gate": gates, "up": ups, "down": tensors.pop("mlp.experts.down_proj")}.items():
        tensors |= {f"mlp.experts.{index}.{part}_proj.weight": matrix for index, matrix in enumerate(matrices)}
    return tensors


def _load(model):
    return load_module(model, "float32", torch.device("cpu"), "auto", "eager")


def _replies(target, prompts):
    return [example.record(target, [prompt], TAPS, length=40 + _DEPTH, temperature=0)[0] for prompt in prompts]
