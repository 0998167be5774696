"""How a checkpoint says that it is quantized. Which of its matrices are is left to its tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NoReturn

from kvrelay.checkpoint.architectures import decoder_section, is_loaded_whole
from kvrelay.checkpoint.families import FAMILIES
from kvrelay.checkpoint.json_files import read_json
from kvrelay.errors import ConfigError

_MODELOPT_FILE = "hf_quant_config.json"
_METHOD_OF_FILE = {
    _MODELOPT_FILE: "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": None,  # AutoRound, EXL3
    "quant_model_description.json": None,  # ModelSlim
    "quanto_qmap.json": None,
}
QUANTIZATION_FILES = tuple(_METHOD_OF_FILE)
_KEYS = ("quantization_config", "compression_config", "quantization")
GROUPS = (128, 64, 32)
MXFP4_GROUP = 32

Section = dict[str, Any]
Activations = Literal["token", "group", "static"]
"""An FP8 scale for each token, for each group of a token's inputs, or the one that is stored with the matrix."""


@dataclass(frozen=True, slots=True)
class Scheme:
    layout: Literal["fp8", "awq", "gptq", "gptq_v2", "compressed", "mxfp4"]
    """Of the stored tensors. All but the first and the last hold 4-bit integers."""
    group: int | None = None
    """The inputs that share a scale, or None for a whole row. In FP8 as many outputs share it too."""
    activations: Activations | None = None
    """None if they are not quantized."""
    has_zero_points: bool = False
    """In the `compressed` layout. Those of AWQ and GPTQ always store them."""
    has_powers_of_2: bool = False
    """The scales of FP8 activations are rounded up to those, as in DeepSeek-V3.1's training."""

    def __str__(self) -> str:
        if self.layout == "fp8":
            by = f"blocks of {self.group}" if self.group else "channel or tensor"
            inputs = {"static": "static scales", None: "not quantized"}.get(self.activations, f"by {self.activations}")
            return f"FP8 by {by}; activations {inputs}" + (", with UE8M0 scales" if self.has_powers_of_2 else "")
        kind = "MXFP4" if self.layout == "mxfp4" else f"4-bit {self.layout}"
        return f"{kind} by {f'groups of {self.group}' if self.group else 'channel'}"


FP8_AT_LOAD = Scheme("fp8", activations="token")
_MODELOPT_SCHEMES = {
    "FP8": Scheme("fp8", activations="static"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8", activations="token"),
    "FP8_PB_WO": Scheme("fp8", 128),
}


def read_scheme(folder: Path, raw_config: Section) -> Scheme | None:
    """Of a served architecture."""
    decoder = decoder_section(raw_config)
    if not (declared := declarations(folder, raw_config, decoder)):
        return None
    origin, section = next(iter(declared.items()))
    method = str(section.get("quant_method") or _METHOD_OF_FILE.get(origin) or _method_by_keys(section)).lower()
    if _is_of_kv_alone(method, section):
        return None
    try:
        if method not in _READERS:
            raise ConfigError(f"method {method} is not supported, only {', '.join(_READERS)}")
        scheme = _READERS[method](section)
        _check_fits(scheme, section, raw_config)
    except ConfigError as error:
        raise ConfigError(f"quantization ({origin}): {error}") from None
    return scheme


def declarations(folder: Path, *sections: Section) -> dict[str, Section]:
    """By the key of config.json or the file that each is in, the former first."""
    in_config = {key: section[key] for key in _KEYS for section in reversed(sections) if section.get(key)}
    in_files = {name: _read_file(folder / name) for name in QUANTIZATION_FILES if (folder / name).is_file()}
    return in_config | {name: values for name, values in in_files.items() if values}


def kv_scheme(section: Section) -> object:
    """What a declaration says of KV, if anything: a name, or a section like that of the weights."""
    return section.get("kv_cache_scheme") or section.get("kv_cache_quant_algo")


def _is_of_kv_alone(method: str, section: Section) -> bool:
    is_sparse = (section.get("sparsity_config") or {}).get("format", "dense") != "dense"
    changes_weights = is_sparse or any(section.get(key) for key in ("quant_algo", "config_groups", "transform_config"))
    return method in ("modelopt", "compressed-tensors") and bool(kv_scheme(section)) and not changes_weights


def _read_file(path: Path) -> Section:
    values = read_json(path)
    section = values.get("quantization")
    if path.name == _MODELOPT_FILE and isinstance(section, dict) and "quant_algo" in section:
        return section if section["quant_algo"] or section.get("kv_cache_quant_algo") else {}  # any export has it
    return values


def _method_by_keys(section: Section) -> str:
    """Some releases of ModelOpt name none."""
    return "modelopt" if "quant_algo" in section else "unnamed"


def _check_fits(scheme: Scheme, section: Section, raw_config: Section) -> None:
    model_type = decoder_section(raw_config)["model_type"]
    if is_loaded_whole(raw_config) or FAMILIES[model_type].needs_plain_weights:
        raise ConfigError(f"it is not supported in {raw_config['model_type']}")
    if decoder_section(raw_config).get("enable_moe_block"):
        raise ConfigError("it is not supported in Gemma 4's mixture of experts")
    if (scheme.layout == "mxfp4") != (model_type == "gpt_oss"):
        raise ConfigError(f"{scheme} is not supported in {model_type}: gpt_oss takes only MXFP4, and only it does")
    is_reordered = scheme.group and section.get("desc_act") and not section.get("static_groups")
    if is_reordered and FAMILIES[model_type].has_experts:
        _refuse("desc_act", "in experts")
    if section.get("lm_head") is True:
        _refuse("a quantized", "lm_head")


def _refuse(key: str, value: object) -> NoReturn:
    raise ConfigError(f"{key} {value} is not supported")


def _one_of(section: Section, key: str, *allowed: Any) -> Any:
    """The first of `allowed` is meant if the key has no value."""
    value = allowed[0] if section.get(key) is None else section[key]
    value = value.lower() if isinstance(value, str) else value
    return value if value in allowed else _refuse(key, value)


def _group(section: Section, key: str) -> int | None:
    size: int = _one_of(section, key, *GROUPS, -1)
    return size if size > 0 else None


def _block(section: Section, key: str) -> int | None:
    block = _one_of(section, key, None, *([size, size] for size in GROUPS))
    return block[0] if block else None


def _read_fp8(section: Section) -> Scheme:
    _one_of(section, "fmt", "e4m3", "float8_e4m3fn")
    block = _block(section, "weight_block_size")
    if _one_of(section, "activation_scheme", "dynamic", "static") == "static":
        _one_of(section, "scale_fmt", "float")
        return Scheme("fp8", block, "static")
    has_powers_of_2 = _one_of(section, "scale_fmt", "float", "ue8m0") == "ue8m0"
    return Scheme("fp8", block, "group" if block else "token", has_powers_of_2=has_powers_of_2)


def _read_modelopt(section: Section) -> Scheme:
    return _MODELOPT_SCHEMES.get(section.get("quant_algo", "")) or _refuse("quant_algo", section.get("quant_algo"))


def _read_awq(section: Section) -> Scheme:
    _one_of(section, "w_bit" if "w_bit" in section else "bits", 4)
    _one_of(section, "version" if "version" in section else "format", "gemm")
    _one_of(section, "backend", "autoawq", "auto")
    return Scheme("awq", _group(section, "q_group_size" if "q_group_size" in section else "group_size"))


def _read_gptq(section: Section) -> Scheme:
    _one_of(section, "bits", 4)
    _one_of(section, "pack_dtype", "int32")
    _one_of(section, "is_marlin_format", False)
    for key in ("rotation", "adapter"):
        _one_of(section, key, None)
    # A pattern that begins with a minus only leaves matrices out, and one with no settings changes nothing.
    if any(own and not pattern.startswith("-:") for pattern, own in (section.get("dynamic") or {}).items()):
        _refuse("dynamic", "with settings for single matrices")
    layout = _one_of(section, "checkpoint_format" if "checkpoint_format" in section else "format", "gptq", "gptq_v2")
    return Scheme(layout, _group(section, "group_size"))


def _read_compressed(section: Section) -> Scheme:
    if section.get("transform_config"):
        _refuse("a", "transform_config")
    _one_of(section.get("sparsity_config") or {}, "format", "dense")
    groups = (section.get("config_groups") or {}).values()
    schemes = {_read_compressed_group(group, group.get("format") or section.get("format")) for group in groups}
    return schemes.pop() if len(schemes) == 1 else _refuse("config_groups", f"with {len(schemes)} schemes")


def _read_compressed_group(group: Section, stored_as: str | None) -> Scheme:
    weights, inputs = group.get("weights") or {}, group.get("input_activations")
    if group.get("output_activations"):
        _refuse("quantizing", "output_activations")
    if (kind := (_number(weights), stored_as)) == ("int4", "pack-quantized"):
        if inputs:
            _refuse("int4 with", f"{_number(inputs)} activations")
        is_grouped = _one_of(weights, "strategy", "group", "channel") == "group"
        size = _group(weights, "group_size") if is_grouped else None
        return Scheme("compressed", size, has_zero_points=not weights.get("symmetric", True))
    if kind not in (("float8", "float-quantized"), ("float8", "naive-quantized")):
        _refuse(kind[0], f"in format {stored_as}")
    _one_of(weights, "symmetric", True)
    _one_of(weights, "strategy", "tensor", "channel", "block")
    block = _block(weights, "block_structure")
    return Scheme("fp8", block, _read_compressed_inputs(inputs, block) if inputs else None)


def _read_compressed_inputs(inputs: Section, block: int | None) -> Activations:
    if _number(inputs) != "float8":
        _refuse("float8 with", f"{_number(inputs)} activations")
    _one_of(inputs, "symmetric", True)
    if not _one_of(inputs, "dynamic", False, True):
        _one_of(inputs, "strategy", "tensor")
        return "static"
    # One scale for all of a batch would make a token's KV depend on its neighbours, so each token gets its own.
    if _one_of(inputs, "strategy", "token", "tensor", "group") != "group":
        return "token"
    return "group" if inputs.get("group_size") == block else _refuse("activations' group_size", inputs["group_size"])


def _number(arguments: Section) -> str:
    return f"{arguments.get('type')}{arguments.get('num_bits')}"


_READERS: dict[str, Callable[[Section], Scheme]] = {
    "fp8": _read_fp8,
    "compressed-tensors": _read_compressed,
    "modelopt": _read_modelopt,
    "awq": _read_awq,
    "gptq": _read_gptq,
    "mxfp4": lambda section: Scheme("mxfp4", MXFP4_GROUP),
}
