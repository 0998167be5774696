"""The sampling mixes: how the requests of a workload choose their tokens."""

from typing import Any

MIXES = ("greedy", "sampled", "logprobs", "penalties", "schema", "one-schema")

_ITEM_PROPERTIES = {
    "id": {"type": "integer", "minimum": 0, "maximum": 9999},
    "status": {"enum": ["open", "closed", "blocked"]},
    "title": {"type": "string"},
    "summary": {"type": "string"},
}


def mix_fields(mix: str, place: int, output_tokens: int) -> dict[str, Any]:
    """What the request at `place` in a batch adds to a greedy completion."""
    if mix == "schema" or (mix == "one-schema" and place == 0):
        schema = {"name": "items", "schema": _longer_than(output_tokens)}
        return {"response_format": {"type": "json_schema", "json_schema": schema}}
    by_mix: dict[str, dict[str, Any]] = {
        "sampled": {"temperature": 0.7, "top_p": 0.9, "top_k": 50},
        "logprobs": {"logprobs": 5},
        "penalties": {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5},
    }
    return by_mix.get(mix, {})


def _longer_than(tokens: int) -> dict[str, Any]:
    """A schema that no model can complete in so many tokens."""
    item = {
        "type": "object",
        "properties": _ITEM_PROPERTIES,
        "required": list(_ITEM_PROPERTIES),
        "additionalProperties": False,
    }
    return {"type": "array", "items": item, "minItems": tokens}
