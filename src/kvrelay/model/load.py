"""Loads a checkpoint onto a device."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedModel,
)

from kvrelay.checkpoint.architectures import decoder_section, is_loaded_in_parts, is_loaded_whole
from kvrelay.checkpoint.checks import check_checkpoint, image_family
from kvrelay.checkpoint.families import ALIASES
from kvrelay.checkpoint.json_files import read_json
from kvrelay.checkpoint.quantization import FP8_AT_LOAD, Scheme, read_scheme
from kvrelay.checkpoint.rope import correct_rope
from kvrelay.checkpoint.weights import check_dtype, check_tensors, name_in_part, unstated_dtype
from kvrelay.core.layout import ceil_div
from kvrelay.errors import ConfigError
from kvrelay.kernels import huge_pages
from kvrelay.model.cpu import fuse_norms, use_cpu_products
from kvrelay.model.quantized.rounded import quantize_layers
from kvrelay.model.quantized.stored import StoredMatrices
from kvrelay.model.tensor_files import read_language_model, read_tensors
from kvrelay.model.vision_families import BESIDE_A_LANGUAGE_MODEL, as_language_model

_DUMMY_SEED = 0
_UPLOAD_THREADS, _UPLOAD_ITEMS = 8, 1 << 24


def pick_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        raise ConfigError(f"device {name} is not there: torch sees {torch.cuda.device_count()} CUDA devices")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def read_config(folder: Path) -> Any:
    """Code that comes with a checkpoint is never run."""
    check_checkpoint(folder)
    raw = read_json(folder / "config.json")
    try:
        if raw["model_type"] in ALIASES:
            config = AutoConfig.for_model(**decoder_section(raw))
        else:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers' validators raise many kinds
        raise ConfigError(f"{folder / 'config.json'} is not valid: {error}") from error
    if is_loaded_in_parts(raw):
        config = _language_config(config, raw)
    vars(config).pop("quantization_config", None)  # or transformers would look for the quantizer's own package
    correct_rope(config.get_text_config(), decoder_section(raw))
    if config.model_type == "ministral" and config.head_dim is None:  # Mistral's class works it out, and this does not
        config.head_dim = config.hidden_size // config.num_attention_heads
    return config


def _language_config(whole: Any, raw: dict[str, Any]) -> Any:
    """With what the file states for the whole model, and not with the defaults of the whole model's class."""
    config = whole.text_config
    config.dtype = whole.dtype or config.dtype
    for key in ("eos_token_id", "tie_word_embeddings"):
        if raw.get(key) is not None:
            setattr(config, key, raw[key])
    return config


def read_module(
    folder: Path, dtype: str, device: torch.device, load_format: str, attention: str, quantization: str | None = None
) -> Any:
    """transformers' own class, set up for `device`. Until `move_module` its weights may be mapped from their files."""
    config, raw = read_config(folder), read_json(folder / "config.json")
    stored, is_whole = read_scheme(folder, raw), is_loaded_whole(raw)
    scheme = _pick_scheme(quantization, stored, device)
    loader = AutoModelForImageTextToText if is_whole else AutoModelForCausalLM
    attentions = {"text_config": attention, "vision_config": "sdpa"} if is_whole else attention
    options = {
        "dtype": getattr(torch, _pick_dtype(dtype, config.dtype or unstated_dtype(raw))),
        "attn_implementation": attentions,
    }
    if load_format == "dummy":
        torch.manual_seed(_DUMMY_SEED)
        with device:
            module = loader.from_config(config, **options)
    else:
        read = partial(_from_tensors, stored) if stored or is_loaded_in_parts(raw) else loader.from_pretrained
        module = _read_weights(read, folder, config, options)
        _restore_decay_rates(module, folder)
    if is_whole:
        module = as_language_model(module, folder)
    elif family := image_family(folder):
        load = partial(_random_part, device) if load_format == "dummy" else partial(_read_part, folder)
        whole = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        module.vision = BESIDE_A_LANGUAGE_MODEL[family](whole, folder, partial(load, module.dtype))
    if scheme and (load_format == "dummy" or not stored):
        quantize_layers(module.model.layers, scheme, device)
    if device.type == "cpu":
        use_cpu_products(module, module.dtype)
        fuse_norms(module)
    return module.eval().requires_grad_(False)


def move_module(module: Any, device: torch.device) -> Any:
    tensors = [*module.parameters(), *module.buffers()]
    if device.type == "cpu":
        _copy_to_one_buffer(tensors)
        return module
    with ThreadPoolExecutor(_UPLOAD_THREADS) as threads:
        list(threads.map(partial(_upload, device), [tensor for tensor in tensors if tensor.is_cpu]))
    torch.cuda.synchronize(device)
    return module


def _upload(device: torch.device, tensor: Tensor) -> None:
    """Through pinned pieces. A copy straight from a mapped file is as slow as one thread's page faults."""
    source, target = tensor.data.reshape(-1), torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    with torch.cuda.device(target.device):  # or pinning would open the first GPU too
        for piece, room in zip(source.split(_UPLOAD_ITEMS), target.view(-1).split(_UPLOAD_ITEMS), strict=True):
            room.copy_(piece.pin_memory(), non_blocking=True)
    tensor.data = target


def _copy_to_one_buffer(tensors: list[Tensor]) -> None:
    """Weights left mapped from their file could change after their fingerprint is taken."""
    sizes = [ceil_div(tensor.nbytes, huge_pages.ALIGNMENT) * huge_pages.ALIGNMENT for tensor in tensors]
    for tensor, room in zip(tensors, huge_pages.empty_bytes(sum(sizes)).split(sizes), strict=True):
        tensor.data = room[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor.data)


def load_module(folder: Path, dtype: str, device: torch.device, load_format: str, attention: str) -> Any:
    return move_module(read_module(folder, dtype, device, load_format, attention), device)


def _read_weights(read: Callable[..., Any], folder: Path, config: Any, options: dict[str, Any]) -> Any:
    try:
        module, report = read(folder, config=config, use_safetensors=True, output_loading_info=True, **options)
    except Exception as error:  # transformers and safetensors raise many kinds for a bad file
        raise ConfigError(f"cannot load the weights in {folder}: {error}") from error
    check_tensors(folder, report["missing_keys"], report["unexpected_keys"])
    return module


def _restore_decay_rates(module: Any, folder: Path) -> None:
    """Qwen3.5 stores their logarithms in float32, and transformers rounds those to the model's dtype."""
    if own := {name: each for name, each in module.named_parameters() if name.endswith(".A_log")}:
        stored = read_language_model(folder)
        for name in own.keys() & stored.keys():
            if stored[name].dtype == torch.float32:
                own[name].data = stored[name].clone()


def _from_tensors(scheme: Scheme | None, folder: Path, config: Any, dtype: torch.dtype, **options: Any) -> Any:
    tensors, matrices = read_language_model(folder), None
    if scheme:
        with torch.device("meta"):
            skeleton = AutoModelForCausalLM.from_config(config, dtype=dtype)
        matrices = StoredMatrices(skeleton, tensors, scheme)
    module, report = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None, config=config, state_dict=matrices.rest if matrices else tensors, dtype=dtype, **options
    )
    if matrices:
        matrices.put_into(module)
    return module, report


def _read_part(folder: Path, dtype: torch.dtype, name: str, kind: Any, config: Any) -> Any:
    def read(folder: Path, **options: Any) -> Any:
        tensors = read_tensors(folder, partial(name_in_part, name))
        if issubclass(kind, PreTrainedModel):
            return kind.from_pretrained(None, state_dict=tensors, dtype=dtype, attn_implementation="sdpa", **options)
        part = kind(config).to(dtype)
        return part, part.load_state_dict(tensors, strict=False)._asdict()

    return _read_weights(read, folder, config, {})


def _random_part(device: torch.device, dtype: torch.dtype, name: str, kind: Any, config: Any) -> Any:
    with device:
        if issubclass(kind, PreTrainedModel):
            return AutoModel.from_config(config, dtype=dtype, attn_implementation="sdpa")
        return kind(config).to(dtype)


def _pick_scheme(asked: str | None, stored: Scheme | None, device: torch.device) -> Scheme | None:
    if asked and stored and stored.layout != asked:
        raise ConfigError(f"quantization {asked} cannot be applied: the checkpoint is already in {stored}")
    scheme = stored or (FP8_AT_LOAD if asked else None)
    if scheme and device.type == "cuda":
        needed = (8, 9) if scheme.layout == "fp8" else (8, 0)
        if torch.cuda.get_device_capability(device) < needed:
            raise ConfigError(f"{scheme} needs a GPU of compute capability {needed[0]}.{needed[1]} or later")
    return scheme


def _pick_dtype(asked: str, own: object) -> str:
    return check_dtype(str(own).removeprefix("torch.") if asked == "auto" else asked)
