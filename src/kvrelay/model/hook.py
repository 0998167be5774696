"""The attention function that transformers calls, and what ties it to the step that is running."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import AttentionInterface

from kvrelay.errors import ConfigError
from kvrelay.kernels.paged import Scoring

_NAME = "kvrelay"
_HARMLESS_ARGUMENTS = ("dropout", "position_ids", "use_cache", "output_router_logits")

Attend = Callable[[int, Tensor, Tensor, Tensor, Scoring], Tensor]
"""(layer, q, k, v, scoring)"""


class Asked(NamedTuple):
    """What a layer asks of its attention. That is surer than any reading of the config."""

    window: int | None
    scoring: Scoring
    heads: int
    kv_heads: int
    head_dim: int

    @property
    def products_per_pair(self) -> int:
        """Of one token attending to one other in a long prefill."""
        latent = self.scoring.expansion
        return self.heads * (latent.key_dim + latent.rotated_dim + latent.value_dim if latent else 2 * self.head_dim)


class Hooks:
    """Gives each layer's attention module a `kvrelay_attend(q, k, v)`, which works once that layer has been `asked`."""

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        self.attend: Attend | None = None
        """The running step's. With None, a pass only fills `asked`."""
        self.asked: dict[int, Asked] = {}
        self.kv_owners: dict[int, int] = {}
        """For each layer that makes no KV, the one whose keys and values it is given, and whose pages it reads."""
        last_of_type: dict[str | None, int] = {}
        for index, layer in enumerate(layers):
            calls = {
                "kvrelay_attend": partial(self._attend, index),
                "kvrelay_ask": partial(self.asked.setdefault, index),
            }
            if attention := getattr(layer, "self_attn", None):  # a recurrent layer has none
                vars(attention).update(calls)
                if getattr(attention, "is_kv_shared_layer", False):
                    self.kv_owners[index] = last_of_type[attention.layer_type]
                else:
                    last_of_type[getattr(attention, "layer_type", None)] = index

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scoring = self.asked[layer].scoring
        if self.attend is None:
            return q.new_zeros((*q.shape[:2], scoring.value_dim(q.shape[2])))
        return self.attend(self.kv_owners.get(layer, layer), q, k, v, scoring)  # which writes the same KV again


def register() -> str:
    """Gives the `attn_implementation` to load a model with."""
    AttentionInterface.register(_NAME, _attention)
    return _NAME


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The flat batch comes as one sequence, [1, heads, tokens, dim]."""
    for name, argument in {**others, "attention_mask": attention_mask}.items():
        if argument is not None and name not in _HARMLESS_ARGUMENTS:
            raise ConfigError(f"the model's attention takes {name!r}, which paged attention does not implement")
    q, k, v = (tensor[0].transpose(0, 1).contiguous() for tensor in (query, key, value))
    module.kvrelay_ask(Asked(sliding_window, Scoring(scaling, softcap, s_aux), q.shape[1], *k.shape[1:]))
    return module.kvrelay_attend(q, k, v)[None], None
