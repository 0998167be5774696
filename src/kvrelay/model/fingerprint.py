"""Names a model by what it computes: the weights' content, and the config that shapes KV."""

import json
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from typing import Any

import torch
from torch import Tensor

from kvrelay.core.hashing import digest
from kvrelay.model.vision import vision_of

# A list of what counts, not of what does not: transformers adds keys from release to release, and servers on
# different releases must agree. A test fails on any key of a served architecture that nobody has judged.
KV_SHAPING_KEYS = (
    "attn_logit_softcapping",
    "head_dim",
    "hidden_act",
    "hidden_activation",
    "layer_types",
    "max_position_embeddings",
    "model_type",
    "n_group",
    "norm_topk_prob",
    "num_attention_heads",
    "num_experts_per_tok",
    "num_key_value_heads",
    "partial_rotary_factor",
    "query_pre_attn_scalar",
    "rms_norm_eps",
    "rope_parameters",
    "routed_scaling_factor",
    "sliding_window",
    "swiglu_alpha",
    "swiglu_limit",
    "topk_group",
)
VISION_SHAPING_KEYS = ("hidden_act", "layer_norm_eps", "num_attention_heads")
_PIECE_BYTES = 64 << 20


def fingerprint(module: Any) -> str:
    """Taken from the tensors as loaded, so no path, file name or sharding has a say."""
    config = {key: value for key in KV_SHAPING_KEYS if (value := getattr(module.config, key, None)) is not None}
    if vision := vision_of(module):
        config["vision"] = {key: getattr(vision.config, key) for key in VISION_SHAPING_KEYS}
    return digest(config=json.dumps(config, sort_keys=True), weights=_hash_weights(module)).hex()


def with_draft(target: str, head: Any) -> str:
    """The fingerprint of pages that also hold the KV of a draft head."""
    return digest(target=target, draft=head.identity, weights=_hash_weights(head)).hex()


def _hash_weights(module: Any) -> bytes:
    """The parameters, and the buffers that come from the checkpoint, such as a router's bias."""
    stored = module.state_dict()
    named = sorted([*module.named_parameters(), *(pair for pair in module.named_buffers() if pair[0] in stored)])
    with ThreadPoolExecutor(min(16, torch.get_num_threads())) as threads:
        return b"".join(threads.map(lambda pair: _hash_tensor(*pair), named))


def _hash_tensor(name: str, tensor: Tensor) -> bytes:
    content = sha256()
    for piece in tensor.detach().contiguous().view(-1).view(torch.uint8).split(_PIECE_BYTES):
        content.update(piece.cpu().numpy().data)
    return digest(name=name, shape=str(tuple(tensor.shape)), dtype=str(tensor.dtype), content=content.digest())
