"""Takes the quantized matrices out of a checkpoint's tensors, and leaves the rest for transformers to load."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kvrelay.checkpoint.quantization import Scheme
from kvrelay.checkpoint.weights import is_kv_scale
from kvrelay.errors import ConfigError
from kvrelay.kernels import quantized
from kvrelay.kernels.quantized import Matrix
from kvrelay.model.experts import stacks_experts
from kvrelay.model.latent import EXPANSION
from kvrelay.model.quantized.layouts import Stored, is_quantized, read_matrix, read_mxfp4, read_rounding
from kvrelay.model.quantized.modules import QuantizedExperts, QuantizedLinear

_MIXTRAL_NAMES = {".w1.": ".gate_proj.", ".w3.": ".up_proj.", ".w2.": ".down_proj.", ".block_sparse_moe.": ".mlp."}

Replace = Callable[[Any], nn.Module]
"""Makes a quantized module from the plain one, once that has its bias."""


class StoredMatrices:
    def __init__(self, skeleton: Any, tensors: dict[str, Tensor], scheme: Scheme) -> None:
        """`skeleton` is the model on the meta device."""
        self._scheme, self._dtype = scheme, skeleton.dtype
        self.rest = {_as_in_the_model(name): tensor for name, tensor in tensors.items() if not is_kv_scale(name)}
        """With a stand-in that takes no memory for each matrix that was taken."""
        self._replacements: dict[str, Replace] = {}
        for name, plain in skeleton.model.layers.named_modules(prefix="model.layers"):
            if isinstance(plain, nn.Linear):
                self._take_linear(name, plain)
            elif stacks_experts(plain):
                self._take_experts(name, plain)
        self._check_rest(skeleton)

    def put_into(self, module: nn.Module) -> None:
        for name, replace in self._replacements.items():
            module.set_submodule(name, replace(module.get_submodule(name)))

    def _take_linear(self, name: str, plain: nn.Linear) -> None:
        stored = Stored(self.rest, f"{name}.", plain.out_features, plain.in_features)
        if not is_quantized(stored):
            return
        matrix, rounding = self._read(stored, plain.bias is not None), read_rounding(stored, self._scheme)
        if name.endswith(f".{EXPANSION}"):
            columns = matrix.arrange(torch.eye(plain.in_features))
            self.rest[f"{name}.weight"] = (matrix.widen(torch.float32) @ columns.T).to(self._dtype)
        else:
            self._replacements[name] = partial(QuantizedLinear, matrix=matrix, rounding=rounding)
            self._stand_in(f"{name}.weight", plain.weight)

    def _take_experts(self, name: str, plain: Any) -> None:
        read = self._read_mxfp4_experts if self._scheme.layout == "mxfp4" else self._read_single_experts
        if matrices := read(name, *plain.down_proj.shape):
            self._replacements[name] = partial(QuantizedExperts, widening=matrices[0], narrowing=matrices[1])
            self._stand_in(f"{name}.gate_up_proj", plain.gate_up_proj)
            self._stand_in(f"{name}.down_proj", plain.down_proj)

    def _read_mxfp4_experts(self, name: str, count: int, width: int, hidden: int) -> list[Matrix]:
        shapes = {"gate_up_proj": (2 * width, hidden), "down_proj": (hidden, width)}
        both = [Stored(self.rest, f"{name}.{part}_", *shape) for part, shape in shapes.items()]
        return [read_mxfp4(stored, count) for stored in both] if both[0].has("blocks") else []

    def _read_single_experts(self, name: str, count: int, hidden: int, width: int) -> list[Matrix]:
        def read_all(part: str, *shape: int) -> list[Matrix]:
            each = [Stored(self.rest, f"{name}.{expert}.{part}.", *shape) for expert in range(count)]
            for stored in each:
                self.rest.pop(f"{stored.prefix}input_scale", None)
                self.rest.pop(f"{stored.prefix}activation_scale", None)
            return [self._read(stored, has_bias=False) for stored in each]

        if not is_quantized(Stored(self.rest, f"{name}.0.down_proj.", hidden, width)):
            return []
        gates, ups = read_all("gate_proj", width, hidden), read_all("up_proj", width, hidden)
        downs = read_all("down_proj", hidden, width)
        if not (quantized.are_alike(gates + ups) and quantized.are_alike(downs)):
            raise ConfigError(f"{name} each order their inputs (g_idx), which is not supported in experts")
        return [quantized.join([quantized.stack(gates), quantized.stack(ups)]), quantized.stack(downs)]

    def _read(self, stored: Stored, has_bias: bool) -> Matrix:
        bias = self.rest.get(f"{stored.prefix}bias")
        if not has_bias and bias is not None and not bias.any():  # AutoGPTQ stores one for every matrix
            del self.rest[f"{stored.prefix}bias"]
        return read_matrix(stored, self._scheme, self._dtype)

    def _stand_in(self, name: str, like: Tensor) -> None:
        self.rest[name] = torch.zeros((), dtype=like.dtype).expand(like.shape)

    def _check_rest(self, skeleton: Any) -> None:
        if not self._replacements:
            raise ConfigError(f"its config says {self._scheme}, but none of its matrices is stored so")
        for name in skeleton.state_dict().keys() & self.rest.keys():  # transformers would cast it, with no scale
            if self.rest[name].itemsize == 1 or not self.rest[name].is_floating_point():
                raise ConfigError(f"{name} is quantized, and only the layers' projections and experts may be")


def _as_in_the_model(name: str) -> str:
    if ".block_sparse_moe." in name:
        for stored, own in _MIXTRAL_NAMES.items():
            name = name.replace(stored, own)
    return name
