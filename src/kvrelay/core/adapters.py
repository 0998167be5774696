"""A LoRA adapter as the engine knows it, and what a rank says when adapters are loaded while serving."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Adapter:
    slot: int
    """Where its weights are, counted from 1. A chunk selects it by this number."""
    digest: bytes


@dataclass(frozen=True, slots=True)
class LoadRefusal:
    kind: Literal["invalid", "missing", "unavailable"]
    message: str
