"""The fingerprint of a loaded model. `file_fingerprint` takes the same one from a model's files."""

import struct
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from typing import Any

import torch
from torch import Tensor

from kvrelay.checkpoint.config_keys import shaping_values
from kvrelay.core.hashing import digest
from kvrelay.core.layout import FP8, KvScales
from kvrelay.model.file_fingerprint import model_digest
from kvrelay.model.file_hashes import tensor_digest
from kvrelay.model.quantized.modules import depends_on_ranks, describe
from kvrelay.model.vision import vision_of

_PIECE_BYTES = 64 << 20


def fingerprint(module: Any, num_ranks: int = 1) -> str:
    """Taken from the tensors as loaded, so no path, file name or sharding has a say."""
    config = shaping_values(module.config)
    if vision := vision_of(module):
        config["vision"] = {key: getattr(vision.config, key) for key in vision.shaping_keys}
    if quantization := describe(module):
        config["quantization"] = quantization
    if depends_on_ranks(module):
        config["ranks"] = num_ranks
    return model_digest(config, _hash_weights(module))


def with_draft(target: str, head: Any) -> str:
    """The fingerprint of pages that also hold the KV of a draft head."""
    return digest(target=target, draft=head.identity, weights=b"".join(_hash_weights(head))).hex()


def with_fp8_kv(model: str, scales: Sequence[KvScales]) -> str:
    """The fingerprint of pages in FP8. A connector that keys its pages by nothing else still keeps them apart."""
    return digest(model=model, kv_dtype=FP8, scales=b"".join(struct.pack("<2f", *each) for each in scales)).hex()


def _hash_weights(module: Any) -> list[bytes]:
    """The parameters, and the buffers that come from the checkpoint, such as a router's bias."""
    stored = module.state_dict()
    named = sorted([*module.named_parameters(), *(pair for pair in module.named_buffers() if pair[0] in stored)])
    with ThreadPoolExecutor(min(16, torch.get_num_threads())) as threads:
        return list(threads.map(lambda pair: _hash_tensor(*pair), named))


def _hash_tensor(name: str, tensor: Tensor) -> bytes:
    content = sha256()
    for piece in tensor.detach().contiguous().view(-1).view(torch.uint8).split(_PIECE_BYTES):
        content.update(piece.cpu().numpy().data)
    return tensor_digest(name, tensor.shape, tensor.dtype, content.digest())
