"""The models for which a test shows that vLLM and our engine mean the same by a page. Others' keys name the engine."""

from typing import Any

from kvrelay.checkpoint.families import FAMILIES

SHARED_ARCHITECTURES = tuple(name for name, family in FAMILIES.items() if family.shares_pages_with_vllm)
SHARED_ROPE_TYPES = ("default", "linear", "llama3")


def why_untested(config: Any) -> str | None:
    """Takes transformers' config."""
    if config.model_type not in SHARED_ARCHITECTURES:
        return f"{config.model_type} is not one of {', '.join(SHARED_ARCHITECTURES)}"
    by_layer_type = [each for each in config.rope_parameters.values() if isinstance(each, dict)]
    for rope in by_layer_type or [config.rope_parameters]:
        if rope.get("rope_type") not in SHARED_ROPE_TYPES:
            return f"its rope_type is {rope.get('rope_type')}"
        if rope.get("partial_rotary_factor", 1) != 1:
            return "only a part of each head is rotated"
    return None
