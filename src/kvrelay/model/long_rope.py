"""LongRoPE with one set of factors for all requests.

transformers takes the long factors once a sequence outgrows the original context, and then computes all its keys
again. A key would so depend on what follows it, and in a flat batch on its neighbours, and could not be cached.
"""

from typing import Any

from kvrelay.checkpoint.rope import context_of


def fix_factors(model: Any, max_seq_len: int | None) -> None:
    """The long ones if any request may need them, as in vLLM. They go into the config, and so into the fingerprint."""
    rope = model.config.rope_parameters
    if rope.get("rope_type") != "longrope":
        return
    is_long = (max_seq_len or 0) > context_of(model.config).default
    rope["short_factor"] = rope["long_factor"] = rope["long_factor" if is_long else "short_factor"]
    model.rotary_emb = type(model.rotary_emb)(model.config).to(model.device)
    model.rotary_emb.rope_type = "default"  # or it would wait for the device at each step, to read the last position
