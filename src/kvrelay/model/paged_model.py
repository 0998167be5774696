"""A transformers model, as the executor uses it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kvrelay.core.layout import CacheSpec, LayerSpec, group_layers
from kvrelay.kernels.paged import Scoring
from kvrelay.model import hook
from kvrelay.model.architectures import DENSE

Attend = Callable[[int, Tensor, Tensor, Tensor, Scoring], Tensor]
"""(layer, q, k, v, scoring)"""


class PagedModel:
    def __init__(self, module: Any, eos_tokens: frozenset[int]) -> None:
        self.module = module
        self.config = module.config
        self.device: torch.device = module.device
        self.dtype = str(module.dtype).removeprefix("torch.")
        self.eos_tokens = eos_tokens
        self.is_compiled = False
        self._attend: Attend | None = None
        self._layers: dict[int, LayerSpec] = {}
        self._kv_shape = (0, 0)
        hook.connect(module.model.layers, self)
        # What each layer really asks of its attention is surer than any reading of the config.
        first = torch.zeros(1, dtype=torch.int32, device=self.device)
        self.forward(first, first, None)

    @property
    def is_static(self) -> bool:
        """Whether the same kernels run whatever the tokens, as compiling and CUDA graphs require."""
        return self.config.model_type in DENSE

    @property
    def weight_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.module.parameters())

    def cache_spec(self, tokens_per_block: int) -> CacheSpec:
        return CacheSpec(group_layers(list(self._layers.values())), tokens_per_block, *self._kv_shape, self.dtype)

    def compile(self) -> None:
        """Layer by layer: they share their graphs, so this takes seconds and not minutes."""
        # Each kind of layer has a graph for one token and one for any number, and a process may hold several models.
        torch._dynamo.config.recompile_limit = max(64, torch._dynamo.config.recompile_limit)
        for layer in self.module.model.layers:
            layer.forward = torch.compile(layer.forward)
        self.is_compiled = True

    @torch.inference_mode()
    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend | None) -> Tensor:
        """Hidden states [tokens, width] of a flat batch. With no `attend` it only takes note of the layers."""
        self._attend = attend
        # Copied, as a view of the step's inputs would tie the compiled graphs to their size and offset.
        inputs = {"input_ids": tokens.long()[None], "position_ids": positions.long()[None]}
        hidden: Tensor = self.module.model(**inputs, use_cache=False).last_hidden_state
        self._attend = None
        return hidden[0]

    @torch.inference_mode()
    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.module.lm_head(hidden)
        cap = getattr(self.config, "final_logit_softcapping", None)
        return logits if cap is None else torch.tanh(logits / cap) * cap

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None, scoring: Scoring) -> Tensor:
        if self._attend is not None:
            return self._attend(layer, q, k, v, scoring)
        # A window as long as the context never slides.
        self._layers[layer] = LayerSpec(window if window and window < self.config.max_position_embeddings else None)
        self._kv_shape = (k.shape[1], k.shape[2])
        return torch.zeros_like(q)
