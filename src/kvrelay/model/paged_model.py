"""A transformers model and what is attached to it, as the executor uses them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvrelay.checkpoint.architectures import DENSE
from kvrelay.checkpoint.rope import context_of
from kvrelay.core.layout import CacheSpec, LayerSpec, group_layers
from kvrelay.kernels.paged import Scoring
from kvrelay.model import hook
from kvrelay.model.attention_dp import SharedMlps
from kvrelay.model.drafts.head import DraftHead
from kvrelay.model.lora import Adapters
from kvrelay.model.merged_projections import merge_projections
from kvrelay.model.sharding import Group
from kvrelay.model.vision import Vision

Attend = Callable[[int, Tensor, Tensor, Tensor, Scoring], Tensor]
"""(layer, q, k, v, scoring)"""


class Inserts(NamedTuple):
    """Embeddings that replace those of some rows of a flat batch."""

    rows: Tensor
    embeddings: Tensor


@dataclass(frozen=True, slots=True)
class Attachments:
    vision: Vision | None = None
    adapters: Adapters | None = None
    draft: DraftHead | None = None
    max_drafts: int = 0
    tensor_group: Group | None = None
    """The ranks that compute the very same tokens as this one."""
    shared_mlps: SharedMlps | None = None


class PagedModel:
    def __init__(self, module: Any, eos_tokens: frozenset[int], folder: Path, attached: Attachments) -> None:
        self.module, self.eos_tokens, self.folder, self.attached = module, eos_tokens, folder, attached
        self.config, self.context = module.config, context_of(module.config)
        self.device: torch.device = module.device
        self.dtype = str(module.dtype).removeprefix("torch.")
        self.vision, self.max_drafts = attached.vision, attached.max_drafts
        self.is_compiled = False
        self._attend: Attend | None = None
        self._specs: dict[int, LayerSpec] = {}
        self._kv_shape, self._query_width = (0, 0), 0
        self._tapped: dict[int, Tensor] = {}
        self._layers = [*module.model.layers, *(attached.draft.layers if attached.draft else ())]
        hook.connect(self._layers, self)
        for index in attached.draft.tapped_layers if attached.draft else ():
            self._layers[index].register_forward_pre_hook(partial(self._tap, index))
        self._take_note_of_layers()

    @property
    def is_static(self) -> bool:
        """Whether the same kernels run whatever the tokens, as compiling and CUDA graphs require.

        Collectives are kept out of both, as that has never been run on several GPUs.
        """
        return self.config.model_type in DENSE and not (self.attached.tensor_group or self.attached.shared_mlps)

    @property
    def can_be_captured(self) -> bool:
        return self.is_compiled and self.device.type == "cuda"

    @property
    def weight_bytes(self) -> int:
        modules = [self.module, *([self.attached.draft] if self.attached.draft else [])]
        return sum(parameter.nbytes for module in modules for parameter in module.parameters())

    @property
    def attention_share(self) -> float:
        """See `ModelTraits`. Experts' weights are stacked in three dimensions, and a token meets only some."""
        experts = getattr(self.config, "num_experts_per_tok", 1)
        weights = (weight for layer in self._layers for weight in layer.parameters())
        products: int = sum(weight.numel() if weight.ndim < 3 else experts * weight[0].numel() for weight in weights)
        return 2 * self._query_width * sum(spec.window is None for spec in self._specs.values()) / products

    def cache_spec(self, tokens_per_block: int) -> CacheSpec:
        return CacheSpec(group_layers(list(self._specs.values())), tokens_per_block, *self._kv_shape, self.dtype)

    def compile(self) -> None:
        """Layer by layer: they share their graphs, so this takes seconds and not minutes."""
        if not self.attached.adapters:
            merge_projections(self.module.model)
            torch.cuda.empty_cache()  # or the weights' old memory would be lost to the KV cache
        # Each kind of layer has a graph for one token and one for any number, and a process may hold several models.
        torch._dynamo.config.recompile_limit = max(64, torch._dynamo.config.recompile_limit)
        for layer in self._layers:
            layer.forward = torch.compile(layer.forward)
        self.is_compiled = True

    @torch.inference_mode()
    def forward(
        self, tokens: Tensor, positions: Tensor, attend: Attend | None, adapters: Tensor, inserts: Inserts | None = None
    ) -> Tensor:
        """Hidden states [tokens, width] of a flat batch, with a draft head's features beside them if there is one."""
        self._select(adapters)
        self._attend = attend
        # Copied, as a view of the step's inputs would tie the compiled graphs to their size and offset.
        embeddings = self.module.model.embed_tokens(tokens.long())
        if inserts:
            embeddings[inserts.rows] = inserts.embeddings
        inputs = {"inputs_embeds": embeddings[None], "position_ids": positions.long()[None]}
        hidden: Tensor = self.module.model(**inputs, use_cache=False).last_hidden_state[0]
        self._attend = None
        if not (draft := self.attached.draft):
            return hidden
        tapped, self._tapped = [self._tapped[index] for index in draft.tapped_layers], {}
        return torch.cat([hidden, draft.features(tapped, hidden)], dim=1)

    def split_features(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """The hidden states and the features that `forward` gave."""
        return output[:, : self.config.hidden_size], output[:, self.config.hidden_size :]

    @torch.inference_mode()
    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.module.lm_head(hidden)
        cap = getattr(self.config, "final_logit_softcapping", None)
        return logits if cap is None else torch.tanh(logits / cap) * cap

    @torch.inference_mode()
    def draft(self, next_tokens: Tensor, features: Tensor, positions: Tensor, attend: Attend | None) -> Tensor:
        assert self.attached.draft is not None
        self._attend = attend
        hidden: Tensor = self.attached.draft(next_tokens.long(), features.clone(), positions.long())
        self._attend = None
        return hidden

    def pick_drafts(self, hidden: Tensor) -> Tensor:
        assert self.attached.draft is not None
        return self.agree(self.attached.draft.pick(hidden))

    def agree(self, tokens: Tensor) -> Tensor:
        """Ranks that went on with different tokens, were it only for a last bit, would write wrong KV."""
        return self.attached.tensor_group.first(tokens) if self.attached.tensor_group else tokens

    def on_any_rank(self, flags: list[bool]) -> list[bool]:
        if not (group := self.attached.tensor_group):
            return flags
        return [count > 0 for count in group.sum(torch.tensor(flags, dtype=torch.int32, device=self.device)).tolist()]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None, scoring: Scoring) -> Tensor:
        if self._attend is not None:
            return self._attend(layer, q, k, v, scoring)
        # A window as long as the context never slides.
        self._specs[layer] = LayerSpec(window if window and window < self.context.longest else None)
        self._kv_shape, self._query_width = (k.shape[1], k.shape[2]), q.shape[1] * q.shape[2]
        return torch.zeros_like(q)

    def _take_note_of_layers(self) -> None:
        """What each layer really asks of its attention is surer than any reading of the config."""
        first = torch.zeros(1, dtype=torch.int32, device=self.device)
        _, features = self.split_features(self.forward(first, first, None, first))
        if self.attached.draft:
            self.draft(first, features, first, None)

    def _select(self, adapters: Tensor) -> None:
        if self.attached.adapters:
            self.attached.adapters.select(adapters)
            if self.attached.shared_mlps:
                self.attached.shared_mlps.share_adapters(adapters)

    def _tap(self, index: int, layer: object, inputs: tuple[Tensor, ...]) -> None:
        self._tapped[index] = inputs[0][0]
