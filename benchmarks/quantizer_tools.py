"""The half of `quantizers` that runs in the quantizers' own environment. It imports nothing of kvrelay.

Its arguments are a model's folder, a folder to write to, and the names of the schemes, or none for all. Each scheme
gives a checkpoint, and a record of what the tool's own model of it computes in float32.
"""

import copy
import sys
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace

import modelopt.torch.quantization as modelopt
import torch
from awq.modules.linear.gemm import WQLinear_GEMM
from awq.quantize.quantizer import AwqQuantizer
from awq.utils.packing_utils import dequantize_gemm
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from modelopt.torch.export import export_hf_checkpoint
from transformers import AutoModelForCausalLM, AutoTokenizer, CompressedTensorsConfig

GROUP = 64  # the usual 128 does not divide SmolLM2's width of 576
LENGTH = 128
SAMPLES = 4
RECORDED_ROWS = 8


def llm_compressor(preset, source, folder, samples):
    """Its own model is the checkpoint as compressed-tensors reads it back."""
    scheme = preset_name_to_scheme(preset, ["Linear"])
    for each in filter(None, (scheme.weights, scheme.input_activations)):
        each.group_size = each.group_size and GROUP
        each.block_structure = each.block_structure and [GROUP, GROUP]
    is_static = scheme.input_activations and not scheme.input_activations.dynamic
    data = Dataset.from_dict({"input_ids": samples.tolist()}) if is_static else None
    model = AutoModelForCausalLM.from_pretrained(source)
    recipe = QuantizationModifier(config_groups={"all": scheme}, ignore=["lm_head"])
    oneshot(model=model, recipe=recipe, dataset=data, num_calibration_samples=SAMPLES)
    model.save_pretrained(folder, save_compressed=True)
    widened = CompressedTensorsConfig(run_compressed=False)
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, quantization_config=widened)


def model_optimizer(config, source, folder, samples):
    """Its own model is the one that it exports from, since it cannot read a checkpoint back."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    modelopt.quantize(model, config, lambda model: model(samples))
    export_hf_checkpoint(copy.deepcopy(model), export_dir=folder)
    return model


def auto_awq(source, folder, samples):
    """It rounds, packs and unpacks. Its search for better weights is left out, as that changes no layout."""
    packed = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float16)
    model = copy.deepcopy(packed).float()
    settings = SimpleNamespace(w_bit=4, group_size=GROUP, zero_point=True)
    for name, linear in linears_of(packed).items():
        linear.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(settings, linear.weight.data)
        own = WQLinear_GEMM.from_linear(linear, 4, GROUP, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
        packed.set_submodule(name, own)
        model.get_submodule(name).weight.data = dequantize_gemm(own.qweight, own.qzeros, own.scales.float(), 4, GROUP).T
    packed.config.quantization_config = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}
    packed.save_pretrained(folder)
    return model


SCHEMES = {
    "autoawq": auto_awq,
    "llm-compressor-w4a16": partial(llm_compressor, "W4A16"),
    "llm-compressor-w4a16-zero-points": partial(llm_compressor, "W4A16_ASYM"),
    "llm-compressor-fp8-block": partial(llm_compressor, "FP8_BLOCK"),
    "llm-compressor-fp8-channel": partial(llm_compressor, "FP8_DYNAMIC"),
    "llm-compressor-fp8-tensor": partial(llm_compressor, "FP8"),
    "modelopt-fp8-block": partial(model_optimizer, modelopt.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG),
    "modelopt-fp8-channel": partial(model_optimizer, modelopt.FP8_PER_CHANNEL_PER_TOKEN_CFG),
    "modelopt-fp8-tensor": partial(model_optimizer, modelopt.FP8_DEFAULT_CFG),
}


def linears_of(model):
    return {name: each for name, each in model.named_modules() if name.endswith("_proj")}


def logprobs_of(model, prompt, embeddings):
    logits = model(inputs_embeds=embeddings[None]).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, prompt[1:, None])[:, 0]


@torch.no_grad()
def record(model, prompt):
    """`nudged` shows how far the tool's own logprobs move when its embeddings change in their last bit."""
    embeddings, products = model.get_input_embeddings()(prompt), {}
    nudged = logprobs_of(model, prompt, embeddings.nextafter(torch.tensor(torch.inf)))

    def keep(name, module, inputs, outputs):
        products[name] = [each[0, -RECORDED_ROWS:].clone() for each in (inputs[0], outputs)]

    for name, linear in linears_of(model).items():
        linear.register_forward_hook(partial(keep, name))
    logprobs = logprobs_of(model, prompt, embeddings)
    return {"prompt": prompt.tolist(), "logprobs": logprobs, "nudged": nudged, "products": products}


def write(source, target, *names):
    if unknown := set(names) - set(SCHEMES):
        sys.exit(f"error: there is no scheme named {min(unknown)!r}, only {', '.join(SCHEMES)}")
    tokens = AutoTokenizer.from_pretrained(source)(topics["execmodel"], return_tensors="pt").input_ids[0]
    passages = tokens[: (1 + SAMPLES) * LENGTH].view(-1, LENGTH)
    for name in names or SCHEMES:
        model = SCHEMES[name](source, Path(target, name), passages[1:])
        torch.save(record(model, passages[0]), Path(target, f"{name}.pt"))


if __name__ == "__main__":
    write(*sys.argv[1:])
