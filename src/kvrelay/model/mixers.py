"""The recurrent layers of hybrid models, on a flat batch and with their state in the cache.

They hold transformers' weights under the same names.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN

from kvrelay.errors import ConfigError
from kvrelay.kernels.paged_state import StepState
from kvrelay.kernels.recurrent import ScanInputs
from kvrelay.model.mixins import mix_in


class StateShape(NamedTuple):
    """Of one layer, on this rank."""

    widths: Sequence[int]
    """The runs of channels that it convolves."""
    taps: int
    heads: int = 0
    matrix_words: int = 0
    """Of each head."""
    common_width: int = 0
    """Channels after the runs, which all heads read."""


class Mixer(nn.Module):
    kvrelay_mixers: "Mixers"
    tail_place: int
    matrix_place: int

    def forward(self, hidden_states: Tensor, **_: Any) -> Tensor:
        state = self.kvrelay_mixers.state
        return torch.zeros_like(hidden_states) if state is None else self.mix(hidden_states[0], state)[None]

    def state_shape(self) -> StateShape:
        raise NotImplementedError

    def mix(self, x: Tensor, state: StepState) -> Tensor:
        raise NotImplementedError


class _GatedDeltaNet(Mixer):
    """Qwen3.5's."""

    def state_shape(self: Any) -> StateShape:
        widths = (self.key_dim, self.key_dim, self.value_dim)
        return StateShape(widths, self.conv_kernel_size, self.num_v_heads, self.head_k_dim * self.head_v_dim)

    def mix(self: Any, x: Tensor, state: StepState) -> Tensor:
        mixed, gate, strength, step = self.project(x)
        widths = self.state_shape().widths
        mixed = ACT2FN[self.activation](state.convolve(self.tail_place, mixed, self.conv1d, widths))
        query, key, value = mixed.float().split(widths, -1)
        query, key = (_unit(each.unflatten(1, (-1, self.head_k_dim))) for each in (query, key))
        log_decay = -self.A_log.float().exp() * functional.softplus(step.float() + self.dt_bias)
        value, strength = value.unflatten(1, (-1, self.head_v_dim)), strength.sigmoid().float()
        out = state.scan(self.matrix_place, ScanInputs(query * self.head_k_dim**-0.5, key, value, log_decay, strength))
        out = self.norm(out.to(x.dtype).reshape(-1, self.head_v_dim), gate.reshape(-1, self.head_v_dim))
        projected: Tensor = self.out_proj(out.view(len(x), -1))
        return projected

    def project(self: Any, x: Tensor) -> tuple[Tensor, ...]:
        """Queries, keys and values side by side; the output's gate; and each head's strength and step."""
        return self.in_proj_qkv(x), self.in_proj_z(x), self.in_proj_b(x), self.in_proj_a(x)


class _GroupedDeltaNet(_GatedDeltaNet):
    """Qwen3-Next's, whose projections give all that belongs to one key head, and then the next."""

    def project(self: Any, x: Tensor) -> tuple[Tensor, ...]:
        heads, values = (self.num_k_heads, -1), self.value_dim // self.num_k_heads
        *mixed, gate = self.in_proj_qkvz(x).unflatten(1, heads).split([self.head_k_dim] * 2 + [values] * 2, -1)
        strength, step = self.in_proj_ba(x).unflatten(1, heads).chunk(2, -1)
        return torch.cat([each.flatten(1) for each in mixed], -1), gate, strength.flatten(1), step.flatten(1)


class _ShortConv(Mixer):
    """LFM2's."""

    def state_shape(self: Any) -> StateShape:
        return StateShape(self.conv.weight.shape[:1], self.conv.weight.shape[2])

    def mix(self: Any, x: Tensor, state: StepState) -> Tensor:
        before, after, x = self.in_proj(x).chunk(3, -1)
        mixed = state.convolve(self.tail_place, before * x, self.conv, self.state_shape().widths)
        projected: Tensor = self.out_proj(after * mixed)
        return projected


class _Mamba2(Mixer):
    """Granite's, in which all heads have the same keys and queries."""

    def state_shape(self: Any) -> StateShape:
        size = self.ssm_state_size
        return StateShape(
            [self.intermediate_size], self.conv_kernel_size, self.num_heads, size * self.head_dim, 2 * size
        )

    def mix(self: Any, x: Tensor, state: StepState) -> Tensor:
        width, size = self.intermediate_size, self.ssm_state_size
        gate, mixed, step = self.in_proj(x).split([width, width + 2 * size, self.num_heads], -1)
        mixed = self.act(state.convolve(self.tail_place, mixed, self.conv1d, [width]))
        value, key, query = mixed.float().split([width, size, size], -1)
        value = value.unflatten(1, (self.num_heads, -1))
        step = functional.softplus(step.float() + self.dt_bias).clamp(*self.time_step_limit)
        inputs = ScanInputs(query[:, None], key[:, None], value * step[..., None], -self.A_log.float().exp() * step)
        out = state.scan(self.matrix_place, inputs) + value * self.D[:, None]
        gated = out.flatten(1) * functional.silu(gate.float())
        mean_square = gated.square().mean(-1, keepdim=True)
        mean_square = self.mean_of_ranks(mean_square) if hasattr(self, "mean_of_ranks") else mean_square
        normed = (gated * (mean_square + self.norm.variance_epsilon).rsqrt()).to(x.dtype)
        projected: Tensor = self.out_proj(self.norm.weight * normed)
        return projected


_MIXERS: dict[str, type[Mixer]] = {
    "Qwen3_5GatedDeltaNet": _GatedDeltaNet,
    "Qwen3_5MoeGatedDeltaNet": _GatedDeltaNet,
    "Qwen3NextGatedDeltaNet": _GroupedDeltaNet,
    "Lfm2ShortConv": _ShortConv,
    "GraniteMoeHybridMambaLayer": _Mamba2,
}


def mixer_of(layer: nn.Module) -> Any:
    """transformers' recurrent module in a decoder layer, or None."""
    return next((child for child in layer.children() if type(child).__name__ in _MIXERS), None)


class Mixers:
    """Takes over the recurrent modules of `layers`, once they are cut to this rank's share."""

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        self.state: StepState | None = None
        """The running step's. With None, they add nothing."""
        self._mixers: list[Mixer] = [mixer for layer in layers if (mixer := mixer_of(layer)) is not None]
        for mixer in self._mixers:
            mix_in(mixer, _MIXERS[type(mixer).__name__])
            mixer.kvrelay_mixers = self

    def lay_out(self, kv_heads: int) -> int:
        """Give each piece of the state its place. Gives the words in each KV head's share."""
        words = 0
        for mixer in self._mixers:
            shape = mixer.state_shape()
            if any(count % kv_heads for count in (*shape.widths, shape.heads)):
                raise ConfigError("the model's recurrent state cannot be divided among its KV heads")
            tail_words = (sum(shape.widths) // kv_heads + shape.common_width) * (shape.taps - 1)
            mixer.tail_place, mixer.matrix_place = words, words + tail_words
            words += tail_words + shape.heads // kv_heads * shape.matrix_words
        return words


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
