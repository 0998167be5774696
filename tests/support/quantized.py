"""Tiny checkpoints in each quantizer's layout, and transformers' plain model with the weights that they mean."""

import json
import re
from functools import partial
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.models import edited_copy, reference_model, save_tiny_model
from tests.support.parity import uncached_tokens

FP8, GROUP = torch.float8_e4m3fn, 32
STATIC_SCALE = 0.02
"""Small enough that some inputs are clamped."""
_PROJECTION = re.compile(r"((language_)?model\..*layers\.\d+\..*(_proj(_qkv|_z|_qkvz)?|_with_mqa|\.w\d))\.weight")


def per_element(scales, shape, rows, columns):
    return scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: shape[0], : shape[1]]


def up_to_powers_of_2(scales):
    return scales.double().log2().ceil().exp2().float()


def fp8(weight, by, scale_name="weight_scale", input_name=None, scale_dtype=torch.float32):
    """Like every writer here, it gives the tensors to store and the weight that they mean."""
    rows, columns = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "block": (GROUP, GROUP)}[by]
    scales = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0] / 448
    scales = (up_to_powers_of_2(scales) if scale_dtype.itemsize == 1 else scales).to(scale_dtype)
    each = per_element(scales.float(), weight.shape, rows, columns)
    codes = (weight / each).to(FP8)
    tensors = {"weight": codes, scale_name: scales.squeeze() if by == "tensor" else scales}
    return tensors | ({input_name: torch.tensor(STATIC_SCALE)} if input_name else {}), codes.float() * each


def integers(weight, group, is_symmetric, groups=None):
    """Values [outputs, inputs], scales and zero points [outputs, groups], and what they mean."""
    groups = torch.arange(weight.shape[1]) // (group or weight.shape[1]) if groups is None else groups
    shape = (len(weight), int(groups.max()) + 1)
    scales = (0.05 + 0.04 * torch.rand(shape)).half()
    zeros = torch.full(shape, 8) if is_symmetric else torch.randint(5, 12, shape)
    values = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 15).long()
    return values, scales, zeros, (values - zeros[:, groups]) * scales[:, groups].float()


def words(values, order=range(8)):
    """Eight of each row's values in an int32, from its lowest bits up."""
    return sum(values[:, place::8] << 4 * position for position, place in enumerate(order)).int().contiguous()


def awq(weight):
    values, scales, zeros, meant = integers(weight, GROUP, False)
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    return {"qweight": words(values.T, order), "qzeros": words(zeros.T, order), "scales": scales.T}, meant


def gptq(weight, group=GROUP, is_symmetric=True, offset=1, is_reordered=False):
    groups = (torch.randperm if is_reordered else torch.arange)(weight.shape[1]) // (group or weight.shape[1])
    values, scales, zeros, meant = integers(weight, group, is_symmetric, groups)
    tensors = {"qweight": words(values).T, "qzeros": words(zeros.T - offset), "scales": scales.T}
    return tensors | {"g_idx": groups.int(), "bias": torch.zeros(len(weight))}, meant


def packed(weight, is_symmetric):
    values, scales, zeros, meant = integers(weight, GROUP, is_symmetric)
    tensors = {"weight_packed": words(values), "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}
    return tensors | ({} if is_symmetric else {"weight_zero_point": words(zeros.T).T}), meant


def compressed(stored_as, weights, inputs=None):
    number = {"type": "float", "num_bits": 8, "symmetric": True}
    group = {"targets": ["Linear"], "weights": number | weights, "input_activations": inputs and number | inputs}
    return {"quant_method": "compressed-tensors", "format": stored_as, "config_groups": {"group_0": group}}


class Layout(NamedTuple):
    config: dict
    write: object = None
    inputs: str = None
    """How the reference rounds them."""


_FLOATS, _INT4 = partial(compressed, "float-quantized"), {"type": "int", "num_bits": 4, "strategy": "group"}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True}
LAYOUTS = {
    "fp8-block": Layout(
        {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [GROUP, GROUP]},
        partial(fp8, by="block", scale_name="weight_scale_inv"),
        "group",
    ),
    "fp8-static": Layout(
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
        partial(fp8, by="tensor", scale_name="weight_scale_inv", input_name="activation_scale"),
        "static",
    ),
    "compressed-channel": Layout(
        _FLOATS({"strategy": "channel"}, {"strategy": "token", "dynamic": True}), partial(fp8, by="channel"), "token"
    ),
    "compressed-weights": Layout(_FLOATS({"strategy": "block", "block_structure": [32, 32]}), partial(fp8, by="block")),
    "modelopt": Layout({"quant_algo": "FP8"}, partial(fp8, by="tensor", input_name="input_scale"), "static"),
    "awq": Layout({"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM", "zero_point": True}, awq),
    "gptq": Layout(_GPTQ, gptq),
    "gptq-reordered": Layout(
        _GPTQ | {"desc_act": True, "sym": False, "group_size": 64},
        partial(gptq, group=64, is_symmetric=False, is_reordered=True),
    ),
    "gptq-v2-channel": Layout(
        _GPTQ | {"checkpoint_format": "gptq_v2", "sym": False, "group_size": -1},
        partial(gptq, group=None, is_symmetric=False, offset=0),
    ),
    "compressed-int4": Layout(
        compressed("pack-quantized", _INT4 | {"group_size": GROUP}), partial(packed, is_symmetric=True)
    ),
    "compressed-zeros": Layout(
        compressed("pack-quantized", _INT4 | {"group_size": GROUP, "symmetric": False}),
        partial(packed, is_symmetric=False),
    ),
    "mxfp4": Layout({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}),
}


class Quantized(NamedTuple):
    folder: object
    meant: object
    """A plain checkpoint."""
    reference: object

    def tokens(self, prompt, count=8):
        return uncached_tokens(self.reference, prompt, count)


def save_quantized(folder, name, model_type="llama", **changes):
    layout, plain = LAYOUTS[name], save_tiny_model(folder / "plain", model_type, **changes)
    weights = load_file(plain / "model.safetensors")
    biases = {key: 0.2 * torch.randn_like(weights[key]) for key in weights if key.endswith("bias")}
    stored, meant = _write_experts(weights) if name == "mxfp4" else write_projections(weights, layout.write)
    model = edited_copy(plain, folder / "quantized", stored | biases, quantization_config=layout.config)
    meant_folder = edited_copy(plain, folder / "meant", meant | biases)
    return Quantized(model, meant_folder, with_rounded_inputs(reference_model(meant_folder), layout.inputs))


def write_projections(weights, write):
    stored, meant = {}, {}
    for match in filter(None, map(_PROJECTION.fullmatch, weights)):
        tensors, meant[match[0]] = write(weights[match[0]])
        stored |= {match[0]: None} | {f"{match[1]}.{part}": tensor.contiguous() for part, tensor in tensors.items()}
    return stored, meant


def _write_experts(weights):
    stored, meant = {}, {}
    for name in (name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))):
        experts, inputs, outputs = weights[name].shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
        stored |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
        meant[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).cpu()
    return stored, meant


def with_rounded_inputs(model, how):
    def rounded(module, arguments):
        groups = arguments[0].unflatten(-1, (-1, GROUP if how in ("group", "powers") else module.in_features))
        scales = torch.tensor(STATIC_SCALE) if how == "static" else groups.abs().amax(-1, keepdim=True) / 448
        scales = up_to_powers_of_2(scales) if how == "powers" else scales
        return ((groups / scales).clamp(-448, 448).to(FP8).float() * scales).flatten(-2)

    for name, module in model.named_modules():
        is_projection = name.endswith(("_proj", "_with_mqa", "_qkv", "_z", "_qkvz")) and not name.endswith("kv_b_proj")
        if how and isinstance(module, torch.nn.Linear) and is_projection and "vision" not in name:
            module.register_forward_pre_hook(rounded)
    return model


def with_scheme(source, folder, config):
    """Only a config, for random weights."""
    folder.mkdir()
    values = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(values | {"quantization_config": config}))
    return folder
