"""Decoder layers of about ten kernels each, for a GPU. transformers' own take about sixty.

They hold the same weights under the same names. A module of a kind that is not known here is simply called.

Attention and MLPs give their result in parts, [parts, tokens, width], where transformers has its batch of one. A layer
leaves it to the next norm to add them up: see `Residual`.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kvrelay.kernels import latent_layer_ops, layer_ops, products
from kvrelay.kernels.grouped import Gating, Groups, Weights
from kvrelay.kernels.latent_layer_ops import Rotation, Routing
from kvrelay.kernels.layer_ops import Norm
from kvrelay.model.experts import Experts
from kvrelay.model.fused_delta_net import fuse_delta_net
from kvrelay.model.hook import Asked
from kvrelay.model.latent import LatentAttention
from kvrelay.model.mixins import mix_in
from kvrelay.model.projections import Joined, join, project, project_all
from kvrelay.model.residual import Residual, add_parts

_GEMMAS = ("Gemma2", "Gemma3")
"""Their norms add 1 to the weights, and a layer also norms what it adds to the residual."""
_WITH_SOFTMAX_ROUTERS = ("Mixtral", "Qwen3Moe", "GptOss")
_FAMILIES = ("Llama", "Qwen2", "Qwen3", "Mistral", "Ministral", "Phi3", "Glm4Moe", *_GEMMAS, *_WITH_SOFTMAX_ROUTERS)
_LATENT = ("DeepseekV3", "Glm4MoeLite")
_DELTA_NETS = ("Qwen3_5", "Qwen3_5Moe", "Qwen3Next")
"""Their norms add 1 to the weights too."""
_WITH_OTHER_ATTENTION = ("Ministral3", *_LATENT, *_DELTA_NETS)
"""The first scales queries by their position, and the last gate its result."""
_GATINGS = {"SiLU": Gating("silu"), "SiLUActivation": Gating("silu"), "GELUTanh": Gating("gelu_tanh")}
"""By the class of the activation."""


class _Norm(nn.Module):
    fused: Norm

    def forward(self, x: Tensor | Residual) -> Tensor:
        return self.after_adding(x)[1]

    def after_adding(self, x: Tensor | Residual) -> tuple[Tensor, Tensor]:
        """The whole of `x`, and that normed."""
        if isinstance(x, Tensor):
            return layer_ops.add_and_norm(x, None, None, self.fused)
        return layer_ops.add_and_norm(x.before, x.update, x.update_norm and x.update_norm.fused, self.fused)


class _Layer(nn.Module):
    input_layernorm: _Norm
    self_attn: nn.Module
    mlp: nn.Module
    fused_norms: tuple[_Norm | None, _Norm, _Norm | None]
    """After attention, before the MLP, and after it."""

    def forward(
        self, hidden_states: Tensor | Residual, position_embeddings: tuple[Tensor, Tensor], **others: Any
    ) -> Residual:
        after_attention, before_mlp, after_mlp = self.fused_norms
        total, x = self.input_layernorm.after_adding(hidden_states)
        if recurrent := self._modules.get("linear_attn"):
            attended = recurrent(x)
        else:
            attended = self.self_attn(hidden_states=x, position_embeddings=position_embeddings, **others)[0]
        total, x = before_mlp.after_adding(Residual(total, attended, after_attention))
        update = self.mlp(x)
        return Residual(total, update[0] if isinstance(update, tuple) else update, after_mlp)


class _Attention(nn.Module):
    kvrelay_attend: Callable[[Tensor, Tensor, Tensor], Tensor]
    fused_shape: tuple[int, int]
    """Heads, and their size."""
    fused_norms: tuple[Norm, Norm] | None
    fused_qkv: Joined
    repeats_angles: bool
    o_proj: nn.Module

    def forward(self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], **_: Any) -> Any:
        qkv = project_all(self.fused_qkv, hidden_states)
        cos, sin = (angles.contiguous() for angles in position_embeddings)
        pairs = cos.shape[2] // 2 if self.repeats_angles else cos.shape[2]
        angles = (cos[0, :, :pairs], sin[0, :, :pairs])
        out = self.kvrelay_attend(*layer_ops.split_and_rotate(qkv, *self.fused_shape, angles, self.fused_norms))
        return project(self.o_proj, out.flatten(1)), None


class _LatentAttention(nn.Module):
    kvrelay_attend: Callable[[Tensor, Tensor, Tensor], Tensor]
    config: Any
    fused_heads: int
    fused_norms: tuple[Norm | None, Norm]
    """Of the compressed query, if there is one, and of the compressed KV."""
    fused_compression: Joined
    q_proj: nn.Module
    q_b_proj: nn.Module
    o_proj: nn.Module

    def forward(self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], **_: Any) -> Any:
        cos, sin = (angles[0].contiguous() for angles in position_embeddings)
        rotation = Rotation(cos, sin, bool(self.config.rope_interleave))
        compressed = project_all(self.fused_compression, hidden_states)
        query, k, v = latent_layer_ops.split_latent(compressed, rotation, *self.fused_norms)
        q = project(self.q_b_proj, query) if self.fused_norms[0] else project(self.q_proj, hidden_states[0])
        out = self.kvrelay_attend(latent_layer_ops.rotate_queries(q, self.fused_heads, rotation), k, v)
        return project(self.o_proj, out.flatten(1)), None


class _Mlp(nn.Module):
    fused_gating: Gating
    fused_widening: Joined
    down_proj: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(self.fused_widening, Weights):
            return project(self.down_proj, products.multiply_gated(x[0], self.fused_widening, self.fused_gating))
        if len(self.fused_widening) == 1:
            gate, up = project(self.fused_widening[0], x[0]).chunk(2, dim=2)
        else:
            gate, up = (projection(x) for projection in self.fused_widening)
        return project(self.down_proj, products.gated(gate, up, x.dtype, self.fused_gating))


class _GatedExperts(Experts):
    fused_gating: Gating

    def widen(self, x: Tensor, groups: Groups) -> Tensor:
        assert isinstance(groups, products.TritonGroups)
        matrix, bias = self.weights("gate_up_proj")
        half = matrix.shape[1] // 2
        rows = (slice(half), slice(half, None)) if self.is_concatenated else (slice(0, None, 2), slice(1, None, 2))
        gate, up = (Weights(matrix[:, each], None if bias is None else bias[:, each]) for each in rows)
        return groups.multiply_gated(x, gate, up, self.fused_gating)


class _Mixture(nn.Module):
    experts: Experts

    def forward(self, x: Tensor) -> Tensor:
        router: Any = self._modules.get("router") or self._modules["gate"]
        logits = products.multiply(x[0], Weights(router.weight, getattr(router, "bias", None)))
        normalize = getattr(router, "norm_topk_prob", True)
        scales, chosen = layer_ops.choose_experts(logits, x.dtype, router.top_k, normalize=normalize)
        return self.experts.each_choice(x[0], chosen, scales).transpose(0, 1)


class _MixtureWithGatedExpert(_Mixture):
    shared_expert: nn.Module
    shared_expert_gate: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        shared = add_parts(self.shared_expert(x)) * self.shared_expert_gate(x).sigmoid()
        return torch.cat([super().forward(x), shared.to(x.dtype)])


class _SigmoidMixture(nn.Module):
    experts: Experts
    shared_experts: nn.Module
    gate: Any
    fused_routing: Routing

    def forward(self, x: Tensor) -> Tensor:
        logits = nn.functional.linear(x[0].float(), self.gate.weight.float())
        scales, chosen = latent_layer_ops.choose_experts(logits, self.gate.e_score_correction_bias, self.fused_routing)
        return torch.cat([self.experts.each_choice(x[0], chosen, scales).transpose(0, 1), self.shared_experts(x)])


def fuse(owners: Iterable[Any], asked: Iterable[Asked]) -> None:
    """Each of `owners` has `layers`, and a `norm` that takes the last one's result. `asked` is of those that attend."""
    asked = iter(asked)
    for owner in owners:
        if _family(getattr(owner, "norm", None), "RMSNorm"):
            _fuse_norms(owner)
            for layer in owner.layers:
                _fuse_layer(layer, asked)


def _family(module: nn.Module | None, kind: str) -> str | None:
    name = type(module).__name__.removesuffix(kind)
    return name if name in _FAMILIES or (name in _WITH_OTHER_ATTENTION and kind != "Attention") else None


def _fuse_norms(owner: nn.Module) -> None:
    norm: Any
    for norm in owner.modules():
        if family := _family(norm, "RMSNorm"):
            adds_one = family in (*_GEMMAS, *_DELTA_NETS)
            norm.fused = Norm(norm.weight, norm.eps if adds_one else norm.variance_epsilon, float(adds_one))
            mix_in(norm, _Norm)


def _fuse_layer(layer: Any, asked: Iterator[Asked]) -> None:
    if hasattr(layer, "linear_attn"):
        fuse_delta_net(layer.linear_attn)
    else:
        _fuse_attention(layer.self_attn, next(asked))
    _fuse_mlp(layer.mlp)
    if family := _family(layer, "DecoderLayer"):
        after = layer.post_attention_layernorm
        is_gemma = family in _GEMMAS
        norms = (after, layer.pre_feedforward_layernorm, layer.post_feedforward_layernorm) if is_gemma else None
        layer.fused_norms = norms or (None, after, None)
        mix_in(layer, _Layer)


def _fuse_attention(attention: Any, asked: Asked) -> None:
    if family := _family(attention, "Attention"):
        _fuse_plain_attention(attention, family, asked)
    elif isinstance(attention, LatentAttention):
        _fuse_latent_attention(attention, asked)


def _fuse_plain_attention(attention: Any, family: str, asked: Asked) -> None:
    projections = _present(attention, "qkv_proj", "q_proj", "k_proj", "v_proj")
    attention.fused_qkv = join(projections)
    attention.fused_norms = tuple(norm.fused for norm in _present(attention, "q_norm", "k_norm")) or None
    attention.fused_shape, attention.repeats_angles = (asked.heads, asked.head_dim), family != "GptOss"
    mix_in(attention, _Attention)


def _fuse_latent_attention(attention: Any, asked: Asked) -> None:
    query_norm, compressing = None, [attention.kv_a_proj_with_mqa]
    if attention.config.q_lora_rank is not None:
        query_norm, compressing = attention.q_a_layernorm.fused, [attention.q_a_proj, *compressing]
    attention.fused_norms = (query_norm, attention.kv_a_layernorm.fused)
    attention.fused_compression, attention.fused_heads = join(compressing), asked.heads
    mix_in(attention, _LatentAttention)


def _fuse_mlp(mlp: Any) -> None:
    if isinstance(experts := getattr(mlp, "experts", None), Experts):
        if (gating := _gating(experts)) and not _present(experts, "gate_up_proj_lora"):
            vars(experts)["fused_gating"] = gating
            mix_in(experts, _GatedExperts)
        _fuse_routing(mlp)
    elif _family(mlp, "MLP") and (gating := _gating(mlp)):
        mlp.fused_gating, mlp.fused_widening = gating, join(_widening(mlp))
        mix_in(mlp, _Mlp)


def _fuse_routing(mlp: Any) -> None:
    """A router with adapters has a class of no family, and is left alone."""
    router = next(iter(_present(mlp, "router", "gate")), None)
    if (family := _family(router, "TopKRouter")) in _WITH_SOFTMAX_ROUTERS:
        mix_in(mlp, _Mixture)
    elif family in _DELTA_NETS:
        _fuse_mlp(mlp.shared_expert)
        mix_in(mlp, _MixtureWithGatedExpert)
    elif _family(router, "TopkRouter") in _LATENT:
        _fuse_sigmoid_mixture(mlp, mlp.config)


def _fuse_sigmoid_mixture(mlp: Any, config: Any) -> None:
    if config.n_shared_experts:
        _fuse_mlp(mlp.shared_experts)
    counts = (config.num_experts_per_tok, config.n_group, config.topk_group)
    mlp.fused_routing = Routing(*counts, bool(config.norm_topk_prob), float(config.routed_scaling_factor))
    mix_in(mlp, _SigmoidMixture)


def _gating(module: Any) -> Gating | None:
    if activations := _present(module, "act_fn", "activation_fn"):
        return _GATINGS.get(type(activations[0]).__name__)
    return Gating("clamped", module.alpha, module.limit) if type(module).__name__.endswith("GptOssExperts") else None


def _present(parent: nn.Module, *names: str) -> list[Any]:
    return [parent._modules[name] for name in names if name in parent._modules]


def _widening(mlp: nn.Module) -> list[Any]:
    return _present(mlp, "gate_up_proj", "gate_proj", "up_proj")
