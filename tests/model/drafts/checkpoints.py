"""Makes and runs heads outside the engine."""

import json

import torch
from safetensors.torch import save_file

from kvrelay.config.settings import SpeculativeConfig
from kvrelay.model.drafts.load import load_draft
from kvrelay.model.load import load_module
from tests.support.drafts import eagle3
from tests.support.models import reference_model


def save_random_head(folder, model):
    """Fills a folder's EAGLE-3 checkpoint with whatever its config calls for."""
    tensors = load(model, eagle3(folder), dummy=True).state_dict()
    save_file({name.replace("layers.0.", "midlayer."): tensors[name] for name in tensors}, folder / "model.safetensors")
    return folder


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def load(model, config, dummy=False, dtype=None):
    target = load_module(model, dtype, torch.device("cpu"), "auto", "eager") if dtype else reference_model(model)
    return load_draft(SpeculativeConfig(**config), model, target, "eager", dummy)


def _features(head, tokens):
    output = head.target.model(torch.tensor([tokens[:-1]]), output_hidden_states=True)
    tapped = [output.hidden_states[layer][0] for layer in head.tapped_layers]
    return head.features(tapped, output.last_hidden_state[0])


@torch.no_grad()
def logits_of(head, tokens):
    """Of the first draft after each token but the first."""
    features = _features(head, tokens)
    return head.logits(head(torch.tensor(tokens[1:]), features, torch.arange(len(features)))).float()


@torch.no_grad()
def drafts_of(head, tokens, count):
    features, tokens = _features(head, tokens), list(tokens)
    for _ in range(count):
        hidden = head(torch.tensor(tokens[1:]), features, torch.arange(len(features)))[-1:]
        tokens.append(int(head.pick(hidden)))
        features = torch.cat([features, hidden])
    return tokens[-count:]
