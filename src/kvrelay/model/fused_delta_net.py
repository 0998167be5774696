"""The gated delta net of Qwen3.5 and Qwen3-Next in five kernels, for a GPU."""

from typing import Any

import torch
from torch import Tensor, nn

from kvrelay.kernels import recurrent_triton
from kvrelay.kernels.recurrent_triton import MAX_TAPS, DeltaNet
from kvrelay.model.mixers import Mixer
from kvrelay.model.mixins import mix_in
from kvrelay.model.projections import Joined, join, project, project_all

_PROJECTIONS = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")


class _DeltaNet(Mixer):
    fused: DeltaNet
    fused_projections: Joined | None
    out_proj: nn.Module
    project: Any

    def forward(self, hidden_states: Tensor, **_: Any) -> Tensor:
        state = self.kvrelay_mixers.state
        assert state is not None
        if self.fused_projections:
            projected = project_all(self.fused_projections, hidden_states).contiguous()
        else:  # Qwen3-Next's come in another order
            projected = torch.cat([each.flatten(1) for each in self.project(hidden_states[0])], -1)[None]
        inputs = recurrent_triton.delta_rule_inputs(state, self.tail_place, projected, self.fused)
        out = recurrent_triton.norm_and_gate(state.scan(self.matrix_place, inputs), projected, self.fused)
        return project(self.out_proj, out)


def fuse_delta_net(net: Any) -> None:
    if net.activation != "silu" or net.conv_kernel_size > MAX_TAPS:
        return
    shape = (net.num_v_heads, net.num_k_heads, net.head_k_dim, net.head_v_dim)
    net.fused = DeltaNet(*shape, net.conv1d.weight, net.A_log, net.dt_bias, net.norm.weight, net.norm.variance_epsilon)
    net.fused_projections = join([getattr(net, name) for name in _PROJECTIONS]) if hasattr(net, "in_proj_z") else None
    mix_in(net, _DeltaNet)
