"""RMS norms in one call on the CPU. transformers takes eight, and for a few tokens each costs more than its work."""

from typing import Any

import torch
from torch import Tensor, nn

from kvrelay.kernels import native
from kvrelay.model.mixins import mix_in

_LIKE_LLAMA = {
    f"{family}RMSNorm"
    for family in ("Llama", "Qwen2", "Qwen3", "Mistral", "Ministral", "Phi3", "Mixtral", "Qwen3Moe", "Glm4Moe")
}
"""Gemma's and gpt-oss's round elsewhere."""


class _FusedNorm(nn.Module):
    weight: Tensor
    variance_epsilon: float

    def forward(self, x: Tensor) -> Any:
        weight = self.weight
        library = native.library_for(x, weight)
        if library is None or x.shape[-1:] != weight.shape or weight.numel() % native.LANES:
            return super().forward(x)
        x, width = x.contiguous(), weight.numel()
        out = torch.empty_like(x)
        sizes = (x.numel() // width, width, native.TYPE_CODES[x.dtype], torch.get_num_threads())
        native.check(library.rms_norm(out.data_ptr(), x.data_ptr(), weight.data_ptr(), *sizes, self.variance_epsilon))
        return out


def fuse_norms(model: nn.Module) -> None:
    if native.library() is None:
        return
    for module in model.modules():
        if type(module).__name__ in _LIKE_LLAMA:
            mix_in(module, _FusedNorm)
