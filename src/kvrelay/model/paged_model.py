"""A transformers model and what is attached to it, as the executor uses them."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvrelay.checkpoint.families import FAMILIES
from kvrelay.checkpoint.rope import context_of
from kvrelay.core.layout import FP8, CacheSpec, HeadShape, KvRounding, KvScales
from kvrelay.kernels.paged_state import StepState
from kvrelay.model.attention_dp import SharedMlps
from kvrelay.model.cpu_layers import make_layers_native
from kvrelay.model.drafts.head import DraftHead
from kvrelay.model.experts import experts_per_token, group_experts
from kvrelay.model.hook import Attend, Hooks
from kvrelay.model.latent import keep_latents
from kvrelay.model.lora import Adapters
from kvrelay.model.mixers import Mixers
from kvrelay.model.residual import Residual, hidden_states
from kvrelay.model.sharding import Group
from kvrelay.model.vision import Vision

__all__ = ["Attachments", "Attend", "Inserts", "PagedModel"]


class Inserts(NamedTuple):
    """Embeddings that replace those of some rows of a flat batch."""

    rows: Tensor
    embeddings: Tensor
    moves: Tensor | None = None
    """[3, tokens]: for multimodal RoPE, what images add to each token's position in time, height and width."""


@dataclass(frozen=True, slots=True)
class Attachments:
    vision: Vision | None = None
    adapters: Adapters | None = None
    draft: DraftHead | None = None
    max_drafts: int = 0
    tensor_group: Group | None = None
    """The ranks that compute the very same tokens as this one."""
    shared_mlps: SharedMlps | None = None
    kv_scales: tuple[KvScales, ...] = ()
    """By layer, if KV is kept in FP8."""


class PagedModel:
    def __init__(self, module: Any, eos_tokens: frozenset[int], folder: Path, attached: Attachments) -> None:
        self.module, self.eos_tokens, self.folder, self.attached = module, eos_tokens, folder, attached
        self.config, self.context = module.config, context_of(module.config)
        self.device: torch.device = module.device
        self.dtype = str(module.dtype).removeprefix("torch.")
        self.vision, self.max_drafts = attached.vision, attached.max_drafts
        self.can_be_captured = False
        self._tapped: dict[int, Tensor] = {}
        self._layer_owners = [module.model, *([attached.draft] if attached.draft else [])]
        self._layers = [layer for owner in self._layer_owners for layer in owner.layers]
        self._hooks, self._mixers = Hooks(self._layers), Mixers(self._layers)
        self._embeds_by_layer = hasattr(module.model, "embed_tokens_per_layer")
        for layer in self._layers:
            group_experts(layer)
            keep_latents(layer)
        for index in attached.draft.tapped_layers if attached.draft else ():
            self._layers[index].register_forward_pre_hook(partial(self._tap, index))
        self._take_note_of_layers()
        self._state_words = self._mixers.lay_out(next(iter(self._hooks.asked.values())).kv_heads)
        if self.device.type == "cpu":
            make_layers_native(module.model)

    @property
    def weight_bytes(self) -> int:
        modules = [self.module, *([self.attached.draft] if self.attached.draft else [])]
        return sum(parameter.nbytes for module in modules for parameter in module.parameters())

    @property
    def attention_share(self) -> float:
        """See `ModelTraits`. Experts' weights are stacked in three dimensions, and a token meets only some."""
        experts = experts_per_token(self.config) or 1
        weights = (weight for layer in self._layers for weight in layer.parameters())
        products: int = sum(weight.numel() if weight.ndim < 3 else experts * weight[0].numel() for weight in weights)
        full = (asked for asked in self._hooks.asked.values() if self._window(asked.window) is None)
        return sum(asked.products_per_pair for asked in full) / products

    def cache_spec(self, tokens_per_block: int) -> CacheSpec:
        layers = {
            number: (self._window(asked.window), HeadShape(asked.kv_heads, asked.head_dim))
            for number, asked in self._hooks.asked.items()
            if number not in self._hooks.kv_owners
        }
        is_latent = FAMILIES[self.config.model_type].is_latent
        spec = replace(CacheSpec.of_layers(layers, tokens_per_block, self.dtype), is_latent=is_latent)
        if scales := self.attached.kv_scales:
            spec = replace(spec, dtype=FP8, rounding=KvRounding(self.dtype, scales))
        return spec.with_state(self._state_words)

    def fuse(self) -> None:
        """For a GPU. From then on steps are captured too."""
        from kvrelay.model.fused import fuse  # CPU builds of torch come without Triton

        fuse(self._layer_owners, self._hooks.asked.values())
        torch.cuda.empty_cache()  # or the old memory of weights that were joined would be lost to the KV cache
        self.can_be_captured = self.device.type == "cuda"

    @torch.inference_mode()
    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: Attend | None,
        adapters: Tensor,
        inserts: Inserts | None = None,
        state: StepState | None = None,
    ) -> Tensor:
        """Hidden states [tokens, width] of a flat batch, with a draft head's features beside them if there is one."""
        self._select(adapters)
        self._hooks.attend, self._mixers.state = attend, state
        embeddings = self.module.model.embed_tokens(tokens)
        if inserts:
            embeddings[inserts.rows] = inserts.embeddings
        inputs = {"inputs_embeds": embeddings[None], "position_ids": positions.long()[None]}
        if inserts and inserts.moves is not None:
            inputs["position_ids"] = inputs["position_ids"] + inserts.moves[:, None]
        if self._embeds_by_layer:
            inputs["per_layer_inputs"] = self.module.model.get_per_layer_inputs(tokens[None], None)
        hidden: Tensor = self.module.model(**inputs, use_cache=False).last_hidden_state[0]
        self._hooks.attend = self._mixers.state = None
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
        if self.config.model_type == "granitemoehybrid":
            return logits / float(self.config.logits_scaling)
        cap = getattr(self.config, "final_logit_softcapping", None)
        return logits if cap is None else torch.tanh(logits / cap) * cap

    @torch.inference_mode()
    def draft(self, next_tokens: Tensor, features: Tensor, positions: Tensor, attend: Attend | None) -> Tensor:
        assert self.attached.draft is not None
        self._hooks.attend = attend
        hidden: Tensor = self.attached.draft(next_tokens.long(), features, positions.long())
        self._hooks.attend = None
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

    def _window(self, asked: int | None) -> int | None:
        """A window as long as the context never slides."""
        return asked if asked and asked < self.context.longest else None

    def _take_note_of_layers(self) -> None:
        first = torch.zeros(1, dtype=torch.int32, device=self.device)
        _, features = self.split_features(self.forward(first, first, None, first))
        if self.attached.draft:
            self.draft(first, features, first, None)

    def _select(self, adapters: Tensor) -> None:
        if self.attached.adapters:
            self.attached.adapters.select(adapters)
            if self.attached.shared_mlps:
                self.attached.shared_mlps.share_adapters(adapters)

    def _tap(self, index: int, layer: object, inputs: tuple[Tensor | Residual, ...]) -> None:
        self._tapped[index] = hidden_states(inputs[0])[0]
