"""`kvrelay demo`."""

from kvrelay.cli.options import SMALL_MODEL, Device, Dtype, Model, Store, StoreKind
from kvrelay.system.signals import interrupt_on_signals


def demo(
    store: Store = StoreKind.FOLDER, model: Model = SMALL_MODEL, dtype: Dtype = None, device: Device = None
) -> None:
    """Show one server replaying what another computed."""
    interrupt_on_signals()
    from kvrelay.bench.demo import run_demo

    run_demo(model, store.value, dtype=dtype, device=device)
