"""`kvrelay demo`."""

from enum import StrEnum
from typing import Annotated

from typer import BadParameter, Option

from kvrelay.cli.options import SMALL_MODEL, Device, Dtype, Model, Store, StoreKind
from kvrelay.system.signals import interrupt_on_signals


class EngineKind(StrEnum):
    KVRELAY = "kvrelay"
    VLLM = "vllm"


Engine = Annotated[EngineKind, Option(case_sensitive=False, help="What the two servers run. vLLM must be installed.")]


def demo(
    store: Store = StoreKind.FOLDER,
    engine: Engine = EngineKind.KVRELAY,
    model: Model = SMALL_MODEL,
    dtype: Dtype = None,
    device: Device = None,
) -> None:
    """Show one server replaying what another computed."""
    if device and engine is EngineKind.VLLM:
        raise BadParameter("vLLM runs on the device that it was built for", param_hint="--device")
    interrupt_on_signals()
    from kvrelay.bench.demo import run_demo

    run_demo(model, store.value, engine.value, dtype=dtype, device=device)
