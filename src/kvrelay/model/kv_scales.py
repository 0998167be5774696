"""The scales of FP8 KV: a checkpoint's own, or else fixed ones. None depends on a request, a device or a rank."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kvrelay.checkpoint.json_files import read_json
from kvrelay.checkpoint.kv_cache import keeps_fp8
from kvrelay.config.settings import Settings
from kvrelay.core.layout import KvScales
from kvrelay.errors import ConfigError
from kvrelay.model.tensor_files import read_language_model

log = logging.getLogger(__name__)

UNCALIBRATED = KvScales(key=4.0, value=1.0)
"""FP8 is as precise at any size within its range, so these only place that range. Keys get room for outliers."""
_SCALE = re.compile(r"model\.(?:text_model\.)?layers\.(\d+)\.self_attn\.(?:\w+\.)?(k|v|kv)_(scale|zero_point)")
_SMALLEST, _LARGEST = 2.0**-64, 2.0**64
"""Far beyond any real scale. Within them no product with a scale leaves float32."""
_CAPABILITY = (8, 9)
_LARGE_BIAS = 30


def pick_scales(settings: Settings, module: Any, device: torch.device) -> list[KvScales]:
    """For each of the model's own layers, or none if KV stays in the model's dtype."""
    folder, asked = Path(settings.model), settings.kv_cache_config.dtype
    if not keeps_fp8(asked, folder, read_json(folder / "config.json"), str(module.dtype).removeprefix("torch.")):
        return []
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < _CAPABILITY:
        if asked == "auto":
            return []
        raise ConfigError("kv_cache_config.dtype fp8 needs a GPU of compute capability 8.9 or later")
    _warn_of_large_biases(module.model.layers)
    stored = {} if settings.load_format == "dummy" else _stored_scales(read_language_model(folder))
    return [
        KvScales(stored.get((layer, "k"), UNCALIBRATED.key), stored.get((layer, "v"), UNCALIBRATED.value))
        for layer in range(len(module.model.layers))
    ]


def _warn_of_large_biases(layers: nn.Module) -> None:
    """Beside a large bias, FP8 has no bits left for what tells one key from another. No scale changes that."""
    biases = (bias for name, bias in layers.named_parameters() if name.endswith(".k_proj.bias"))
    if (largest := max((bias.abs().max().item() for bias in biases), default=0)) >= _LARGE_BIAS:
        log.warning(
            "this model's keys have biases of up to %.0f, so KV in FP8 may spoil its answers; "
            "compare them with kv_cache_config.dtype set to the model's dtype",
            largest,
        )


def _stored_scales(tensors: Mapping[str, Tensor]) -> dict[tuple[int, str], float]:
    """By layer, and "k" or "v". Of a scale for each head the largest serves all, and clips none."""
    scales: dict[tuple[int, str], float] = {}
    for name, tensor in tensors.items():
        if not (match := _SCALE.fullmatch(name)):
            continue
        if match[3] == "zero_point":
            if tensor.float().any():
                raise ConfigError(f"{name} is not 0, and FP8 KV with zero points is not supported")
            continue
        scale = tensor.float().max().item() if tensor.numel() else 0.0
        if not _SMALLEST <= scale <= _LARGEST:
            raise ConfigError(f"{name} is {scale}, which cannot be a scale of FP8 KV")
        scales |= {(int(match[1]), part): scale for part in match[2]}
    return scales
