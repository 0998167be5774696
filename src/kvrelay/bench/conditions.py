"""What a benchmark's figures were measured on."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from kvrelay.bench import hardware
from kvrelay.bench.target import Target

if TYPE_CHECKING:
    from kvrelay.bench.compute_floors import ComputeFloors


@dataclass(frozen=True, slots=True, kw_only=True)
class Conditions:
    """Every report begins with these."""

    model: str
    dtype: str
    device: str
    hardware: str
    """Of the machine that ran the benchmark and measured the floors."""
    pool: str

    @classmethod
    def of(cls, target: Target, server_card: dict[str, Any], *, pooled: bool = True) -> Self:
        engine = server_card.get("engine") or {}
        device = hardware.pick_device(engine.get("device", target.settings.device))
        return cls(
            model=server_card["id"],
            dtype=engine.get("dtype", target.settings.dtype),
            device=str(device),
            hardware=hardware.describe(device),
            pool=target.pool_description if pooled else "no pool",
        )

    @property
    def in_words(self) -> str:
        return f"{self.model} in {self.dtype}, {self.pool}\n{self.hardware}"

    def measure_floors(self, target: Target, lengths: list[int]) -> "ComputeFloors":
        """Call it once the servers have left the device."""
        from kvrelay.bench.compute_floors import measure  # it imports transformers' models, which takes seconds

        return measure(target.options.model, self.dtype, self.device, target.settings.load_format, lengths)
