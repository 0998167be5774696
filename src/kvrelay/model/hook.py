"""The attention function that transformers calls, and the operator that hides paging from `torch.compile`."""

from collections.abc import Iterable
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from kvrelay.errors import ConfigError
from kvrelay.kernels.paged import Scoring

_NAME = "kvrelay"
_HARMLESS_ARGUMENTS = ("dropout", "position_ids", "use_cache", "output_router_logits")


class Receiver(Protocol):
    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None, scoring: Scoring) -> Tensor: ...


# An operator takes only tensors and numbers, so each attention module carries a handle: its receiver's id and
# its layer. As a tensor the handle is an input and not a constant, and all layers share one compiled graph.
_receivers: WeakValueDictionary[int, Receiver] = WeakValueDictionary()


def register() -> str:
    """Gives the `attn_implementation` to load a model with."""
    AttentionInterface.register(_NAME, _attention)
    return _NAME


def connect(layers: Iterable[nn.Module], receiver: Receiver) -> None:
    _receivers[id(receiver)] = receiver
    for index, layer in enumerate(layers):
        layer.get_submodule("self_attn").kvrelay_layer_handle = torch.tensor([id(receiver), index], device="cpu")


def refuse_unknown(arguments: dict[str, Any]) -> None:
    for name, argument in arguments.items():
        if argument is not None and name not in _HARMLESS_ARGUMENTS:
            raise ConfigError(f"the model's attention takes {name!r}, which paged attention does not implement")


def attend(layer_handle: Tensor, q: Tensor, k: Tensor, v: Tensor, window: int | None, scoring: Scoring) -> Tensor:
    """What the operator does. A module that is never compiled can call it directly."""
    receiver, layer = layer_handle.tolist()
    return _receivers[receiver].attend(layer, q, k, v, window, scoring)


def attend_opaquely(
    layer_handle: Tensor, q: Tensor, k: Tensor, v: Tensor, window: int | None, scoring: Scoring
) -> Tensor:
    """The same through the operator, which the compiler does not look into."""
    out: Tensor = _paged_attention(layer_handle, q.contiguous(), k.contiguous(), v.contiguous(), window, *scoring)
    return out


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
    refuse_unknown({**others, "attention_mask": attention_mask})
    q, k, v = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return attend_opaquely(module.kvrelay_layer_handle, q, k, v, sliding_window, Scoring(scaling, softcap, s_aux))[
        None
    ], None


# It writes to the pages, but nothing that the compiler can see reads them.
@torch.library.custom_op("kvrelay::paged_attention", mutates_args=())
def _paged_attention(
    layer_handle: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: int | None,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    return attend(layer_handle, q, k, v, window, Scoring(scale, softcap, sinks))


@_paged_attention.register_fake
def _shape_of_result(layer_handle: Tensor, q: Tensor, *_: object) -> Tensor:
    return torch.empty_like(q)
