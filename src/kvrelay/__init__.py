"""An OpenAI-compatible LLM server whose replicas share one KV cache."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvrelay.core.sampling import SamplingParams
    from kvrelay.errors import KvRelayError
    from kvrelay.frontend.llm import LLM

__version__ = "0.1.0"
__all__ = ["LLM", "KvRelayError", "SamplingParams"]

_HOMES = {"LLM": "kvrelay.frontend.llm", "KvRelayError": "kvrelay.errors", "SamplingParams": "kvrelay.core.sampling"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `kvrelay --help` does not wait for transformers.
    if name not in _HOMES:
        raise AttributeError(f"module 'kvrelay' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
