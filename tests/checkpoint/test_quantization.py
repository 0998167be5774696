"""What a config says about quantization."""

import json

import pytest

from kvrelay.checkpoint.checks import check_checkpoint
from kvrelay.checkpoint.quantization import Scheme, read_scheme
from kvrelay.errors import ConfigError
from tests.support.quantized import LAYOUTS, compressed

AWQ, GPTQ, FP8, PACKED = (LAYOUTS[name].config for name in ("awq", "gptq", "fp8-block", "compressed-int4"))
CHANNEL, TOKEN = {"strategy": "channel"}, {"strategy": "token", "dynamic": True}
INT4, INT8 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}, {"type": "int", "num_bits": 8}
BLOCK = {"strategy": "block", "block_structure": [128, 128]}
FLOATS = "float-quantized"


def write(folder, scheme=None, files=None, model_type="llama"):
    config = {"model_type": model_type, "quantization_config": scheme}
    for name, values in {"config.json": config, **(files or {})}.items():
        (folder / name).write_text(json.dumps(values))
    return config


@pytest.mark.parametrize(
    ("section", "files", "scheme"),
    [
        (FP8 | {"weight_block_size": [128, 128]}, {}, Scheme("fp8", 128, "group")),
        ({"quant_algo": "FP8", "kv_cache_scheme": "FP8", "config_groups": {}}, {}, Scheme("fp8", None, "static")),
        ({"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, {}, Scheme("fp8", 128)),
        (compressed(FLOATS, BLOCK, TOKEN | {"strategy": "group", "group_size": 128}), {}, Scheme("fp8", 128, "group")),
        (compressed(FLOATS, CHANNEL, TOKEN | {"strategy": "tensor"}), {}, Scheme("fp8", None, "token")),
        (compressed(FLOATS, {"strategy": "tensor"}, {"strategy": "tensor"}), {}, Scheme("fp8", None, "static")),
        (GPTQ | {"dynamic": {"-:.*attn.*": {}}}, {}, Scheme("gptq", 32)),
        (None, {"quantize_config.json": {"bits": 4, "group_size": -1, "desc_act": True}}, Scheme("gptq")),
        (None, {"quant_config.json": {"w_bit": 4, "q_group_size": 64}}, Scheme("awq", 64)),
    ],
)
def test_schemes_are_read(section, files, scheme, tmp_path):
    assert read_scheme(tmp_path, write(tmp_path, section, files)) == scheme


@pytest.mark.parametrize(
    ("section", "words"),
    [
        ({"quant_method": "bitsandbytes"}, "method bitsandbytes"),
        ({"quant_method": "fbgemm_fp8"}, "method fbgemm_fp8"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "quant_algo NVFP4"),
        ({"quant_method": "mxfp4"}, "MXFP4 .* is not supported in llama"),
        (FP8 | {"fmt": "e5m2"}, "fmt e5m2"),
        (FP8 | {"scale_fmt": "ue4m3"}, "scale_fmt ue4m3"),
        (FP8 | {"weight_block_size": [1, 32]}, r"weight_block_size \[1, 32\]"),
        (AWQ | {"version": "gemv"}, "version gemv"),
        (AWQ | {"group_size": 16}, "group_size 16"),
        (GPTQ | {"bits": 8}, "bits 8"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format marlin"),
        (GPTQ | {"lm_head": True}, "lm_head"),
        (GPTQ | {"dynamic": {"+:.*mlp.*": {"bits": 8}}}, "dynamic"),
        (compressed("int-quantized", INT8 | CHANNEL, INT8 | TOKEN), "int8 in format int-quantized"),
        (compressed("nvfp4-pack-quantized", {"num_bits": 4}), "float4 in format nvfp4-pack-quantized"),
        (compressed("pack-quantized", INT4, INT8 | TOKEN), "int4 with int8 activations"),
        (compressed(FLOATS, {"strategy": "group", "group_size": 32}), "strategy group"),
        (PACKED | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (PACKED | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (PACKED | {"config_groups": {}}, "with 0 schemes"),
        ("fp8", "malformed"),
    ],
)
def test_any_other_is_refused_by_name(section, words, tmp_path):
    write(tmp_path, section)
    with pytest.raises(ConfigError, match=words):
        check_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "section", "words"),
    [
        ("mixtral", GPTQ | {"desc_act": True}, "desc_act in experts"),
        ("gpt_oss", FP8, "not supported in gpt_oss"),
        ("idefics3", AWQ, "not supported in idefics3"),
    ],
)
def test_a_scheme_that_does_not_fit_the_family_is_refused(model_type, section, words, tmp_path):
    write(tmp_path, section, model_type=model_type)
    with pytest.raises(ConfigError, match=words):
        check_checkpoint(tmp_path)
