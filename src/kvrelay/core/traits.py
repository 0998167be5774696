"""What the scheduler and the cache know of a model, beside the shape of its KV."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from kvrelay.core.adapters import Adapter


@dataclass(frozen=True, slots=True)
class ModelTraits:
    vocab_size: int
    max_seq_len: int
    eos_tokens: frozenset[int] = frozenset()
    adapters: Mapping[str, bytes] = field(default_factory=dict)
    """The digest of each LoRA adapter, by name. A request keeps the traits that it arrived under."""
    adapter_slots: Mapping[str, int] = field(default_factory=dict)
    """The number by which a chunk selects each."""
    image_token: int = -1
    """The placeholder that an image's embeddings replace, or -1."""
    max_drafts: int = 0
    """If not 0, the pages also hold a draft layer's KV, which at each position depends on the next token."""
    attention_share: float = 0
    """What attending to one earlier token adds to the arithmetic of a token, as a share of the rest."""

    def with_adapters(self, adapters: Mapping[str, Adapter]) -> Self:
        digests = {name: each.digest for name, each in adapters.items()}
        return replace(self, adapters=digests, adapter_slots={name: each.slot for name, each in adapters.items()})
