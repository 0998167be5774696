"""What someone who wrote an unknown key most likely meant."""

from collections.abc import Iterator
from difflib import get_close_matches
from typing import get_args

from kvrelay.config.section import Section, UnknownKey
from kvrelay.config.settings import Settings

_FLAGS = ("host", "port", "grpc", "api_key", "served_model_name")
_VLLM_NAMES = {
    "block_size": "tokens_per_block",
    "enable_prefix_caching": "enable_block_reuse",
    "gpu_memory_utilization": "free_gpu_memory_fraction",
    "max_model_len": "max_seq_len",
    "max_num_batched_tokens": "max_num_tokens",
    "max_num_seqs": "max_batch_size",
}


def hint(unknown: UnknownKey) -> str:
    """Empty if nothing is near. The same name in another section beats a similar one in this."""
    name = unknown.key.rpartition(".")[2].strip().lower().replace("-", "_")
    if name in _FLAGS:
        return f"; it is given only as the flag --{name.replace('_', '-')}"
    name, places = _VLLM_NAMES.get(name, name), list(_places(Settings, "at the top level"))
    keys = {key for key, _ in places}
    near = [name] if name in keys else get_close_matches(name, unknown.known, 1) or get_close_matches(name, keys, 1)
    if not near:
        return ""
    if near[0] in unknown.known:
        return f"; did you mean {near[0]!r}?"
    return f"; {near[0]!r} goes {' or '.join(place for key, place in places if key == near[0])}"


def _places(section: type[Section], place: str, prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, field in section.model_fields.items():
        yield key, place
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                yield from _places(kind, f"under {prefix}{key}", f"{prefix}{key}.")
