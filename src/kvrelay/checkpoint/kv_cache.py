"""Which dtype a model's KV is kept in, from the setting and from what its checkpoint declares."""

from pathlib import Path
from typing import Any

from kvrelay.checkpoint.architectures import decoder_section
from kvrelay.checkpoint.quantization import declarations, kv_scheme
from kvrelay.errors import ConfigError


def keeps_fp8(asked: str, folder: Path, raw_config: dict[str, Any], dtype: str) -> bool:
    """`asked` is `kv_cache_config.dtype`, and `dtype` the model's. A declaration counts only where it can be met."""
    decoder = decoder_section(raw_config)
    is_latent = bool(decoder.get("kv_lora_rank"))
    if asked == "auto":
        sections = declarations(folder, raw_config, decoder).values()
        return not is_latent and any(_is_fp8(kv_scheme(section)) for section in sections if isinstance(section, dict))
    if asked not in ("fp8", dtype):
        raise ConfigError(f"kv_cache_config.dtype is {asked}, but the model's is {dtype}; give that, auto or fp8")
    if asked == "fp8" and is_latent:
        raise ConfigError("kv_cache_config.dtype fp8 is not supported with latent attention")
    return asked == "fp8"


def _is_fp8(scheme: object) -> bool:
    if isinstance(scheme, dict):
        return (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
    return str(scheme).lower() == "fp8"
