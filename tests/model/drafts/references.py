"""What a head should draft, worked out with no cache and none of kvrelay's code."""

import json
from functools import cache

import torch
from safetensors.torch import load_file
from torch.nn.functional import linear, rms_norm, silu
from transformers import AutoModelForCausalLM
from transformers.cache_utils import MtpCache
from transformers.modeling_layers import MtpModel

from tests.support.models import reference_model


class PlainEagle3:
    """From the checkpoint's tensors, as the example saves them. Every step recomputes the whole sequence."""

    def __init__(self, model, head):
        self.target = reference_model(model)
        self.config = json.loads((head / "config.json").read_text())
        self.weights = load_file(head / "model.safetensors")

    @torch.no_grad()
    def drafts(self, tokens, count):
        """What follows `tokens`, of which the target has read all but the last."""
        states = self.target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        features, tokens = self._fuse([states[layer][0] for layer in self._taps]), list(tokens)
        for _ in range(count):
            hidden = self._layer(features, tokens[1:])[-1:]
            normed = self._norm(hidden, "norm")
            token = int(linear(normed, self.weights.get("lm_head.weight", self.target.lm_head.weight)).argmax())
            tokens.append(int(self.weights["t2d"].nonzero()[token]) if "t2d" in self.weights else token)
            features = torch.cat([features, normed if self.config.get("norm_output") else hidden])
        return tokens[-count:]

    @property
    def _taps(self):
        return self.config["eagle_aux_hidden_state_layer_ids"]

    def _fuse(self, states):
        if self.config.get("fc_norm"):
            states = [self._norm(state, f"fc_norm.{index}") for index, state in enumerate(states)]
        joined = torch.cat(states, dim=1)
        return self._linear(self._norm(joined, "input_norm") if self.config.get("norm_before_fc") else joined, "fc")

    def _layer(self, features, tokens):
        own, ids = self.weights.get("embed_tokens.weight"), torch.tensor(tokens)
        embeds = self.target.model.embed_tokens(ids) if own is None else own[ids]
        normed = self._norm(features, "midlayer.hidden_norm")
        x = normed if self.config.get("norm_before_residual") else features
        x = x + self._attention(torch.cat([self._norm(embeds, "midlayer.input_layernorm"), normed], dim=1))
        y = self._norm(x, "midlayer.post_attention_layernorm")
        gated = silu(self._linear(y, "midlayer.mlp.gate_proj")) * self._linear(y, "midlayer.mlp.up_proj")
        return x + self._linear(gated, "midlayer.mlp.down_proj")

    def _attention(self, x):
        size = self.config["head_dim"]
        q, k, v = (self._linear(x, f"midlayer.self_attn.{name}_proj").split(size, dim=1) for name in "qkv")
        future, heads = torch.ones(len(x), len(x)).triu(1).bool(), []
        for index, query in enumerate(q):
            shared = index * len(k) // len(q)
            scores = self._rotate(query) @ self._rotate(k[shared]).T / size**0.5
            heads.append(scores.masked_fill(future, -torch.inf).softmax(1) @ v[shared])
        return self._linear(torch.cat(heads, dim=1), "midlayer.self_attn.o_proj")

    def _rotate(self, x):
        half = x.shape[1] // 2
        angles = torch.arange(len(x))[:, None] * self.config["rope_theta"] ** (-torch.arange(half) / half)
        turned = torch.complex(x[:, :half], x[:, half:]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], dim=1)

    def _linear(self, x, name):
        return linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def _norm(self, x, name):
        return rms_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], self.config.get("rms_norm_eps", 1e-6))


class TransformersMtp:
    """transformers' own module, read from the checkpoint by its own loader."""

    def __init__(self, model):
        self.target = _with_mtp_layer(model)
        self.module = MtpModel.from_pretrained(self.target).eval()

    @torch.no_grad()
    def drafts(self, tokens, count):
        """The module drafts one token. For more it is fed its own output, as it feeds a second layer."""
        features, tokens = self.target.model(torch.tensor([tokens[:-1]])).last_hidden_state, list(tokens)
        outputs = []
        hook = self.module.layers[0].register_forward_hook(lambda _, __, output: outputs.append(output))
        for _ in range(count):
            ids, positions = torch.tensor([tokens[1:]]), torch.arange(1, len(tokens))[None]
            empty = MtpCache(config=self.target.config.get_mtp_config())
            tokens.append(int(self.module(ids, features, torch.ones_like(ids), positions, empty)[0]))
            features = torch.cat([features, outputs[-1][:, -1:]], dim=1)
        hook.remove()
        return tokens[-count:]


@cache
def _with_mtp_layer(model):
    target = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")
    # Its loader looks for the layer only where the two published models have it.
    target._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{target.config.num_hidden_layers}.*"]
    return target
