"""Shows on a CPU whether a step could be captured as a CUDA graph."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kvrelay.engine.executor.inputs import pack, unpack
from kvrelay.model.experts import Experts

NOT_IN_A_GRAPH = {"item", "_local_scalar_dense", "is_nonzero", "equal", "nonzero", "lift_fresh", "masked_select"}
"""They read a value from the device, or upload one."""


def calls_of_a_decode(engine, monkeypatch):
    """The names of torch's operations. Attention and experts have kernels of their own on a GPU, and are left out."""
    executor, called = engine.engine._executor, set()
    monkeypatch.setattr(Experts, "forward", lambda self, x, *_: x)
    step = pack([executor.memory.scratch_chunk(start=5)] * 2)
    inputs = unpack(step.buffer, step.spans, len(executor.memory.spec.attention_groups))

    class Calls(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            called.add(function.overloadpacket.__name__)
            return function(*arguments, **options or {})

    with torch.inference_mode(), Calls():
        executor._forward(inputs.tokens, inputs, lambda layer, q, *_: q)
    return called
